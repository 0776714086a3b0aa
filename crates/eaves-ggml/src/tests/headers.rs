//! Holds `abi`, `host` and `version` to ggml's own headers, by assertions that a C compiler checks.

use std::io::Write;
use std::mem::offset_of;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use crate::abi::*;
use crate::version::api_version;

/// For each field, its place in our struct, and its name and type in ggml's.
macro_rules! fields {
    ($ours:ty = $theirs:literal { $($field:ident = $name:literal: $kind:literal,)* }) => {
        vec![$(
            format!("offsetof(struct {}, {}) == {}", $theirs, $name, offset_of!($ours, $field)),
            format!("SAME(((struct {} *)0)->{}, {})", $theirs, $name, $kind),
        )*]
    };
}

fn size<T>(theirs: &str) -> Vec<String> {
    vec![format!("sizeof(struct {theirs}) == {}", size_of::<T>())]
}

fn backend<const COPIES: usize>() -> Vec<String> {
    let fields = fields!(Backend<COPIES> = "ggml_backend" {
        guid = "guid": "uint8_t (*)[16]",
        name = "iface.get_name": "const char *(*)(ggml_backend_t)",
        free = "iface.free": "void (*)(ggml_backend_t)",
        compute = "iface.graph_compute": "enum ggml_status (*)(ggml_backend_t, struct ggml_cgraph *)",
        device = "device": "ggml_backend_dev_t",
    });
    [fields, size::<Backend<COPIES>>("ggml_backend")].concat()
}

fn claims(api_version: i32) -> Vec<String> {
    let tensor = fields!(Tensor<'_> = "ggml_tensor" {
        kind = "type": "enum ggml_type",
        sizes = "ne": "int64_t[4]",
        strides = "nb": "size_t[4]",
        op = "op": "enum ggml_op",
        parameters = "op_params": "int32_t[16]",
        flags = "flags": "int32_t",
        sources = "src": "struct ggml_tensor *[10]",
        data = "data": "void *",
        name = "name": "char[64]",
    });
    let registry = fields!(Registry = "ggml_backend_reg" {
        api_version = "api_version": "int",
        name = "iface.get_name": "const char *(*)(ggml_backend_reg_t)",
        device_count = "iface.get_device_count": "size_t (*)(ggml_backend_reg_t)",
        device = "iface.get_device": "ggml_backend_dev_t (*)(ggml_backend_reg_t, size_t)",
        function = "iface.get_proc_address": "void *(*)(ggml_backend_reg_t, const char *)",
    });
    let device = fields!(Device = "ggml_backend_device" {
        name = "iface.get_name": "const char *(*)(ggml_backend_dev_t)",
        description = "iface.get_description": "const char *(*)(ggml_backend_dev_t)",
        memory = "iface.get_memory": "void (*)(ggml_backend_dev_t, size_t *, size_t *)",
        kind = "iface.get_type": "enum ggml_backend_dev_type (*)(ggml_backend_dev_t)",
        properties = "iface.get_props": "void (*)(ggml_backend_dev_t, struct ggml_backend_dev_props *)",
        new_backend = "iface.init_backend": "ggml_backend_t (*)(ggml_backend_dev_t, const char *)",
        buffer_type = "iface.get_buffer_type": "ggml_backend_buffer_type_t (*)(ggml_backend_dev_t)",
        supports_op = "iface.supports_op": "bool (*)(ggml_backend_dev_t, const struct ggml_tensor *)",
        supports_buffer_type = "iface.supports_buft": "bool (*)(ggml_backend_dev_t, ggml_backend_buffer_type_t)",
        registry = "reg": "ggml_backend_reg_t",
    });
    let properties = fields!(Properties = "ggml_backend_dev_props" {
        name = "name": "const char *",
        description = "description": "const char *",
        kind = "type": "enum ggml_backend_dev_type",
    });
    let constants = [
        ("GGML_BACKEND_API_VERSION", api_version),
        ("GGML_TYPE_F32", TYPE_F32),
        ("GGML_TYPE_F16", TYPE_F16),
        ("GGML_TYPE_BF16", TYPE_BF16),
        ("GGML_TYPE_Q8_0", TYPE_Q8_0),
        ("GGML_TYPE_Q4_0", TYPE_Q4_0),
        ("GGML_TYPE_I32", TYPE_I32),
        ("GGML_BACKEND_DEVICE_TYPE_ACCEL", DEVICE_ACCELERATOR),
        ("GGML_STATUS_SUCCESS", STATUS_SUCCESS),
        ("GGML_STATUS_FAILED", STATUS_FAILED),
    ];
    let functions = [
        "ggml_version, const char *(void)",
        "ggml_op_name, const char *(enum ggml_op)",
        "ggml_type_name, const char *(enum ggml_type)",
        "ggml_graph_n_nodes, int (struct ggml_cgraph *)",
        "ggml_graph_node, struct ggml_tensor *(struct ggml_cgraph *, int)",
        "ggml_get_data, void *(const struct ggml_tensor *)",
        "ggml_backend_get_device, ggml_backend_dev_t (ggml_backend_t)",
        "ggml_backend_dev_backend_reg, ggml_backend_reg_t (ggml_backend_dev_t)",
        "ggml_backend_cpu_buffer_type, ggml_backend_buffer_type_t (void)",
        "ggml_backend_buft_is_host, bool (ggml_backend_buffer_type_t)",
        "ggml_backend_set_n_threads_t, void (*)(ggml_backend_t, int)",
    ];
    let either_backend = format!("({}) || ({})", backend::<3>().join(" && "), backend::<5>().join(" && "));
    [
        tensor,
        registry,
        device,
        properties,
        size::<Tensor<'_>>("ggml_tensor"),
        size::<Registry>("ggml_backend_reg"),
        size::<Device>("ggml_backend_device"),
        constants.map(|(name, value)| format!("{name} == {value}")).into(),
        functions.map(|pair| format!("SAME({pair})")).into(),
        vec![either_backend],
    ]
    .concat()
}

fn version_in(ggml: &Path) -> String {
    let build = fs::read_to_string(ggml.join("CMakeLists.txt")).unwrap();
    let part =
        |name| build.split_once(&format!("set(GGML_VERSION_{name} ")).unwrap().1.split_once(')').unwrap().0;
    ["MAJOR", "MINOR", "PATCH"].map(part).join(".")
}

#[test]
#[ignore = "needs GGML_SOURCES, a list like PATH of ggml's source folders"]
fn the_declarations_are_those_of_ggml() {
    for ggml in env::split_paths(&env::var_os("GGML_SOURCES").expect("GGML_SOURCES is not set")) {
        let version = version_in(&ggml);
        let mut claims =
            claims(api_version(&version).unwrap_or_else(|| panic!("ggml {version} is not known")));
        if fs::read_to_string(ggml.join("include/ggml.h")).unwrap().contains("ggml_build_forward_select") {
            claims.push(format!("GGML_TENSOR_FLAG_COMPUTE == {FLAG_COMPUTE}"));
        }
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-Iinclude", "-include", "src/ggml-backend-impl.h", "-xc", "-"]);
        let mut compiler = compiler.current_dir(&ggml).stdin(Stdio::piped()).spawn().unwrap();
        let source = compiler.stdin.as_mut().unwrap();
        writeln!(source, "#define SAME(a, b) __builtin_types_compatible_p(__typeof__(a), b)").unwrap();
        claims.iter().for_each(|claim| writeln!(source, "_Static_assert({claim}, {claim:?});").unwrap());
        assert!(compiler.wait().unwrap().success(), "the declarations differ from ggml {version}");
        println!("ggml {version}: {} assertions hold", claims.len());
    }
}
