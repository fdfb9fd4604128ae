//! The live page. It is one reply, which holds no data and loads nothing but `/status` and `/savings`.

use http_body_util::Full;
use hyper::header::CONTENT_SECURITY_POLICY;

use super::{Response, response};
use crate::new_id;

pub fn page() -> Response {
    let (nonce, style, script) = (new_id(""), include_str!("style.css"), include_str!("script.js"));
    let own = format!(
        r#"<style nonce="{nonce}">{style}</style><script type="module" nonce="{nonce}">{script}</script></head>"#
    );
    let mut response =
        response("text/html; charset=utf-8", Full::from(include_str!("page.html").replace("</head>", &own)));
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src data:; \
         form-action 'none'; frame-ancestors 'none'"
    );
    response.headers_mut().insert(CONTENT_SECURITY_POLICY, policy.try_into().expect("it is plain text"));
    response
}
