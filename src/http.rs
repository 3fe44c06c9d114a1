//! The HTTP client, for debuginfod and Pyroscope.

use std::sync::Arc;
use std::time::Duration;

use ureq::tls::{PemItem, RootCerts, TlsConfig};

/// Where distributions keep their trusted certificates, an organisation's own included.
const CERTIFICATE_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// A client whose requests end after `timeout`. It uses the proxy that the environment names.
pub fn agent(timeout: Duration) -> ureq::Agent {
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but is far lighter to build"
    )]
    let provider = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(provider))
        .root_certs(system_certificates().unwrap_or(RootCerts::WebPki));
    let config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .timeout_global(Some(timeout))
        .user_agent(concat!("sampler/", env!("CARGO_PKG_VERSION")));
    config.build().new_agent()
}

fn system_certificates() -> Option<RootCerts> {
    let chosen = std::env::var_os("SSL_CERT_FILE");
    let mut bundles = chosen
        .into_iter()
        .chain(CERTIFICATE_BUNDLES.map(Into::into));
    let bundle = bundles.find_map(|path| std::fs::read(path).ok())?;
    let certificates: Vec<_> = ureq::tls::parse_pem(&bundle)
        .map_while(Result::ok)
        .filter_map(|item| match item {
            PemItem::Certificate(certificate) => Some(certificate),
            _ => None,
        })
        .collect();
    (!certificates.is_empty()).then(|| RootCerts::new_with_certs(&certificates))
}
