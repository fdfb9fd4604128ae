//! `rouse wake` and `rouse park`.

use anyhow::Context;
use reqwest::Method;

use crate::admin::Admin;
use crate::table::seconds;

#[derive(clap::Args)]
pub struct Move {
    /// Names or aliases, which are taken in turn
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,

    #[command(flatten)]
    admin: Admin,
}

impl Move {
    /// `verb` is the end of the route.
    pub async fn run(self, verb: &str) -> anyhow::Result<()> {
        for model in &self.models {
            let reply = self.admin.call(Method::POST, &["models", model, verb], None).await?;
            let text = |field: &str| reply[field].as_str().with_context(|| self.admin.remedy());
            let (name, from, tier) = (text("name")?, text("from")?, text("tier")?);
            match reply["seconds"].as_f64().filter(|_| from != tier) {
                Some(time) => say!("{name} has gone from {from} to {tier} in {}", seconds(time)),
                None => say!("{name} is already {tier}"),
            }
        }
        Ok(())
    }
}
