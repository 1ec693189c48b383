//! A bare QUIC round trip, with the settings of the agents' own links.

use std::net::{Ipv4Addr, UdpSocket};
use std::thread;

use anyhow::{Context, Result, anyhow};
use levada_net::link;
use levada_net::tls::{Admit, Credentials, MEMBER_NAME};
use levada_proto::control::Identity;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use tokio::runtime::{Builder, Runtime};

use super::{MESSAGE_BYTES, median_ms, on_core};

pub fn quic_trip_us() -> Result<f64> {
    let credentials = Credentials::new(&identity()?)?;
    let bind = || UdpSocket::bind((Ipv4Addr::LOCALHOST, 0));
    let (near, far) = (bind()?, bind()?);
    let address = far.local_addr()?;
    let echo = async {
        let endpoint = link::endpoint(far, &credentials, Admit::Members)?;
        let connection = endpoint.accept().await.context("it is closed")?.await?;
        let (mut send, mut receive) = connection.accept_bi().await?;
        let mut message = [0; MESSAGE_BYTES];
        while receive.read_exact(&mut message).await.is_ok() {
            send.write_all(&message).await?;
        }
        Ok(())
    };
    let ask = || {
        let runtime = runtime()?;
        let _entered = runtime.enter();
        let endpoint = link::endpoint(near, &credentials, Admit::Members)?;
        let connection = runtime.block_on(link::connect(&endpoint, address, MEMBER_NAME))?;
        let (mut send, mut receive) = runtime.block_on(connection.open_bi())?;
        let mut message = [0; MESSAGE_BYTES];
        let trip_ms = median_ms(|| {
            runtime.block_on(async {
                send.write_all(&message).await?;
                receive.read_exact(&mut message).await.map_err(std::io::Error::other)
            })
        });
        connection.close(0u32.into(), b"");
        runtime.block_on(endpoint.wait_idle());
        trip_ms
    };
    let limit = crate::rig::http::PATIENCE;
    thread::scope(|scope| {
        let echo = scope.spawn(|| {
            on_core(1, || runtime()?.block_on(async { tokio::time::timeout(limit, echo).await? }))
        });
        let trip_ms = on_core(0, ask)?;
        echo.join().map_err(|_| anyhow!("the echo panicked"))??;
        Ok(trip_ms * 1e3)
    })
}

fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

pub(super) fn identity() -> Result<Identity> {
    let (root_key, key) = (KeyPair::generate()?, KeyPair::generate()?);
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, "root");
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let root = authority.self_signed(&root_key)?.der().to_vec();
    let member = CertificateParams::new([MEMBER_NAME.into()])?;
    let certificate = member.signed_by(&key, &Issuer::new(authority, root_key))?.der().to_vec();
    Ok(Identity { root, certificate, key: key.serialize_der() })
}
