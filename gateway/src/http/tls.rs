//! The certificate that the API is served with.

use std::sync::Arc;

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{self, ServerConfig};

#[derive(Clone)]
pub struct Certificate(pub(super) TlsAcceptor);

#[derive(Debug, thiserror::Error)]
pub enum CertificateError {
    #[error("the certificate's file holds no certificate in PEM; give the chain, with the server's own first")]
    NoCertificate,
    #[error("the key's file holds no private key in PEM; give one without a passphrase")]
    NoKey,
    #[error(
        "the certificate and the key cannot be used together ({0}); give the key that the certificate was made for"
    )]
    Unusable(rustls::Error),
}

impl Certificate {
    pub fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self, CertificateError> {
        let [chain, key] = [chain, key].map(|pem| pem.strip_prefix(b"\xef\xbb\xbf").unwrap_or(pem));
        let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<Vec<_>, _>>().ok();
        let chain = chain.filter(|chain| !chain.is_empty()).ok_or(CertificateError::NoCertificate)?;
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| CertificateError::NoKey)?;
        let builder = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let mut config = builder
            .with_safe_default_protocol_versions()
            .map_err(CertificateError::Unusable)?
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .map_err(CertificateError::Unusable)?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Self(Arc::new(config).into()))
    }
}
