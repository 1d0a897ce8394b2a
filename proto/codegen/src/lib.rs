//! The part of tonic-prost-build's API that etcd-client and `berth-proto` call, on protox instead of protoc.

use prost::Message;
use std::io;
use std::path::{Path, PathBuf};
use tonic_build::{CodeGenBuilder, manual::Method};

pub fn configure() -> Builder {
    Builder { server: true, descriptors: None }
}

pub struct Builder {
    server: bool,
    descriptors: Option<PathBuf>,
}

impl Builder {
    pub fn build_server(self, server: bool) -> Self {
        Self { server, ..self }
    }

    pub fn file_descriptor_set_path(self, path: impl AsRef<Path>) -> Self {
        Self { descriptors: Some(path.as_ref().to_owned()), ..self }
    }

    pub fn compile_protos<P: AsRef<Path>>(self, files: &[P], includes: &[P]) -> io::Result<()> {
        let descriptors = protox::compile(files, includes).map_err(|error| io::Error::other(format!("{error:?}")))?;
        self.descriptors.iter().try_for_each(|path| std::fs::write(path, descriptors.encode_to_vec()))?;
        prost_build::Config::new()
            .bytes([".berth"])
            .btree_map([".berth"])
            .service_generator(Box::new(self))
            .compile_fds(descriptors)
    }
}

impl prost_build::ServiceGenerator for Builder {
    fn generate(&mut self, source: prost_build::Service, code: &mut String) {
        let service = Service { methods: source.methods.iter().map(method).collect(), source };
        let generator = CodeGenBuilder::new();
        code.push_str(&generator.generate_client(&service, "").to_string());
        if self.server {
            code.push_str(&generator.generate_server(&service, "").to_string());
        }
    }
}

fn method(rpc: &prost_build::Method) -> Method {
    let mut method = Method::builder()
        .name(&rpc.name)
        .route_name(&rpc.proto_name)
        .input_type(format!("super::{}", rpc.input_type))
        .output_type(format!("super::{}", rpc.output_type))
        .codec_path("tonic_prost::ProstCodec");
    if rpc.client_streaming {
        method = method.client_streaming();
    }
    if rpc.server_streaming {
        method = method.server_streaming();
    }
    method.build()
}

/// `tonic_build::manual::Service` has one string for the Rust name (`Kv`) and the route (`KV`).
struct Service {
    source: prost_build::Service,
    methods: Vec<Method>,
}

impl tonic_build::Service for Service {
    type Comment = String;
    type Method = Method;

    fn name(&self) -> &str {
        &self.source.name
    }

    fn package(&self) -> &str {
        &self.source.package
    }

    fn identifier(&self) -> &str {
        &self.source.proto_name
    }

    fn methods(&self) -> &[Method] {
        &self.methods
    }

    fn comment(&self) -> &[String] {
        &[]
    }
}
