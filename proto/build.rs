//! Compiles every `.proto` under `sbx/v1`, with no `protoc`, and makes the messages printable as JSON.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use prost::Message;

const FOLDER: &str = "sbx/v1";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed={FOLDER}");
    let mut files = Vec::new();
    for entry in fs::read_dir(FOLDER)? {
        let path = entry?.path();
        if path.extension().is_some_and(|ext| ext == "proto") {
            files.push(path);
        }
    }
    files.sort();

    let mut compiler = protox::Compiler::new(["."])?;
    compiler
        .include_source_info(true)
        .include_imports(true)
        .open_files(files)
        .map_err(|error| format!("{error:?}"))?;
    let descriptors = compiler.file_descriptor_set();
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;

    // The server routes calls through its own table, so only clients are generated.
    let mut builder = tonic_prost_build::configure()
        .build_server(false)
        .btree_map(".")
        .type_attribute(".", "#[derive(serde::Serialize)]")
        .enum_attribute(".", r#"#[serde(rename_all = "snake_case")]"#);
    for (path, attribute) in serde_attributes(&compiler) {
        builder = builder.field_attribute(path, attribute);
    }
    builder.compile_fds(descriptors)?;
    fs::write(out.join("methods.rs"), method_list(&compiler))?;
    fs::write(out.join("conventions.rs"), conventions(&compiler))?;
    Ok(())
}

/// Finds the fields whose Rust type hides what they are: bytes and enums.
fn serde_attributes(compiler: &protox::Compiler) -> Vec<(String, String)> {
    let mut attributes = Vec::new();
    for message in compiler.descriptor_pool().all_messages() {
        for field in message.fields() {
            let kind = field.kind();
            let function = if let Some(enumeration) = kind.as_enum() {
                format!("crate::json::enumeration::<crate::{}, _>", enumeration.name())
            } else if field.field_descriptor_proto().r#type().as_str_name() == "TYPE_BYTES" {
                "crate::json::bytes".to_owned()
            } else {
                continue;
            };
            let path = match field.containing_oneof().filter(|oneof| !oneof.is_synthetic()) {
                Some(oneof) => format!(".{}.{}", oneof.full_name(), field.name()),
                None => format!(".{}", field.full_name()),
            };
            attributes.push((path, format!(r#"#[serde(serialize_with = "{function}")]"#)));
        }
    }
    attributes
}

fn method_list(compiler: &protox::Compiler) -> String {
    let mut list = String::from("&[");
    for service in compiler.descriptor_pool().services() {
        for method in service.methods() {
            list += &format!(
                r#"Declared {{ path: "/{}/{}", request: "{}", reply: "{}", streams_in: {}, streams_out: {} }},"#,
                service.full_name(),
                method.name(),
                method.input().name(),
                method.output().name(),
                method.is_client_streaming(),
                method.is_server_streaming(),
            );
        }
    }
    list + "]"
}

/// Implements `Reply` and `PagedRequest` by the names of fields.
fn conventions(compiler: &protox::Compiler) -> String {
    let mut code = String::new();
    for message in compiler.descriptor_pool().all_messages() {
        if message.package_name() != "sbx.v1" || message.parent_message().is_some() {
            continue;
        }
        let name = message.name();
        let has = |field| message.get_field_by_name(field).is_some();
        code += &format!("impl Reply for {name} {{");
        if has("warnings") {
            code += "fn warnings_mut(&mut self) -> Option<&mut Vec<String>> { Some(&mut self.warnings) }";
        }
        if has("next_page_token") {
            let list = message.fields().find(|field| field.is_list());
            if let Some(list) = list {
                code += &format!("fn listed(&self) -> usize {{ self.{}.len() }}", list.name());
            }
            code += "fn take_next_page(&mut self) -> String { std::mem::take(&mut self.next_page_token) }";
        }
        code += "}\n";
        if has("page_token") {
            code += &format!("impl PagedRequest for {name} {{");
            code += "fn set_page(&mut self, token: String, size: u32) { (self.page_token, self.page_size) = (token, size); } }\n";
        }
    }
    code
}
