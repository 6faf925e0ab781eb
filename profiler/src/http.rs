//! The HTTP client for the few requests that the profiler makes, each to an address that the user gave.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use ureq::http::Uri;
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};
use ureq::{Agent, Proxy};

/// Where Debian, Fedora, SUSE and Alpine keep the certificates that the system trusts.
const BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A client for the server at `url`, whose requests each end within `timeout`. Any status counts as an answer.
///
/// It obeys the usual proxy variables, except for a server on this machine.
pub fn client(url: &Uri, timeout: Duration) -> Agent {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let local = host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but is small and cross-compiles with gcc alone"
    )]
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .root_certs(system_roots().unwrap_or(RootCerts::WebPki));
    Agent::config_builder()
        .user_agent(concat!("profiler/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_global(Some(timeout))
        .proxy(Proxy::try_from_env().filter(|_| !local))
        .tls_config(tls.build())
        .build()
        .into()
}

/// `None` in an image that has no certificates, where the built-in list has to do.
fn system_roots() -> Option<RootCerts> {
    let mut paths = env::var_os("SSL_CERT_FILE").into_iter().chain(BUNDLES.map(Into::into));
    let bundle = paths.find_map(|path| fs::read(path).ok())?;
    let certificates = parse_pem(&bundle).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    });
    Some(certificates.into())
}
