//! Holds `abi` to ggml's own headers, by assertions that a C compiler checks. The plug-in checks the layouts as it runs,
//! but it cannot check the functions' types.

use std::env;
use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use crate::host::abi::*;

/// For each field, its place in our struct, and its name and type in ggml's.
macro_rules! fields {
    ($ours:ty = $theirs:literal { $($field:ident = $name:literal: $kind:literal,)* }) => {
        vec![$(
            format!("offsetof(struct {}, {}) == {}", $theirs, $name, offset_of!($ours, $field)),
            format!("SAME(((struct {} *)0)->{}, {})", $theirs, $name, $kind),
        )*]
    };
}

fn claims() -> Vec<String> {
    let tensor = fields!(Tensor = "ggml_tensor" {
        kind = "type": "enum ggml_type",
        sizes = "ne": "int64_t[4]",
        strides = "nb": "size_t[4]",
        op = "op": "enum ggml_op",
        parameters = "op_params": "int32_t[16]",
        sources = "src": "struct ggml_tensor *[10]",
        data = "data": "void *",
    });
    let arena = fields!(Arena = "ggml_init_params" {
        bytes = "mem_size": "size_t",
        memory = "mem_buffer": "void *",
        leaves_out_data = "no_alloc": "bool",
    });
    let constants = [
        ("GGML_TYPE_F32", TYPE_F32),
        ("GGML_TYPE_F16", TYPE_F16),
        ("GGML_N_TASKS_MAX", ALL_THREADS),
        ("GGML_STATUS_SUCCESS", STATUS_SUCCESS),
        ("GGML_STATUS_FAILED", STATUS_FAILED),
        ("sizeof(struct ggml_init_params)", size_of::<Arena>() as i32),
    ];
    let functions = [
        "ggml_version, const char *(void)",
        "ggml_type_name, const char *(enum ggml_type)",
        "ggml_blck_size, int64_t (enum ggml_type)",
        "ggml_op_desc, const char *(const TENSOR)",
        "ggml_get_data, void *(const TENSOR)",
        "ggml_graph_n_nodes, int (GRAPH)",
        "ggml_graph_node, TENSOR(GRAPH, int)",
        "ggml_graph_overhead, size_t (void)",
        "ggml_init, CONTEXT(struct ggml_init_params)",
        "ggml_free, void (CONTEXT)",
        "ggml_new_tensor_4d, TENSOR(CONTEXT, enum ggml_type, SIZES)",
        "ggml_custom_4d, TENSOR(CONTEXT, enum ggml_type, SIZES, TENSOR *, int, ggml_custom_op_t, int, void *)",
        "ggml_custom_op_t, void (*)(TENSOR, int, int, void *)",
        "ggml_new_graph, GRAPH(CONTEXT)",
        "ggml_build_forward_expand, void (GRAPH, TENSOR)",
        "ggml_backend_cpu_reg, ggml_backend_reg_t (void)",
        "ggml_backend_reg_name, const char *(ggml_backend_reg_t)",
        "ggml_backend_reg_dev_get, ggml_backend_dev_t (ggml_backend_reg_t, size_t)",
        "ggml_backend_reg_get_proc_address, void *(ggml_backend_reg_t, const char *)",
        "ggml_backend_dev_name, const char *(ggml_backend_dev_t)",
        "ggml_backend_dev_description, const char *(ggml_backend_dev_t)",
        "ggml_backend_dev_supports_op, bool (ggml_backend_dev_t, const TENSOR)",
        "ggml_backend_dev_init, ggml_backend_t (ggml_backend_dev_t, const char *)",
        "ggml_backend_name, const char *(ggml_backend_t)",
        "ggml_backend_graph_compute, enum ggml_status (ggml_backend_t, GRAPH)",
        "ggml_backend_free, void (ggml_backend_t)",
        "ggml_backend_set_n_threads_t, void (*)(ggml_backend_t, int)",
    ];
    let constants = constants.map(|(name, value)| format!("{name} == {value}"));
    [tensor, arena, constants.into(), functions.map(|pair| format!("SAME({pair})")).into()].concat()
}

const PREAMBLE: &str = "#include <ggml-cpu.h>
#define SAME(a, b) __builtin_types_compatible_p(__typeof__(a), b)
#define TENSOR struct ggml_tensor *
#define GRAPH struct ggml_cgraph *
#define CONTEXT struct ggml_context *
#define SIZES int64_t, int64_t, int64_t, int64_t";

#[test]
#[ignore = "needs GGML_HEADERS, a list like PATH of folders with ggml's public headers"]
fn the_declarations_are_those_of_ggml() {
    for folder in env::split_paths(&env::var_os("GGML_HEADERS").expect("GGML_HEADERS is not set")) {
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-I.", "-xc", "-"]).current_dir(&folder);
        let mut compiler = compiler.stdin(Stdio::piped()).spawn().unwrap();
        let (source, claims) = (compiler.stdin.as_mut().unwrap(), claims());
        writeln!(source, "{PREAMBLE}").unwrap();
        claims.iter().for_each(|claim| writeln!(source, "_Static_assert({claim}, {claim:?});").unwrap());
        assert!(
            compiler.wait().unwrap().success(),
            "the declarations differ from those in {}",
            folder.display()
        );
        println!("{}: {} assertions hold", folder.display(), claims.len());
    }
}
