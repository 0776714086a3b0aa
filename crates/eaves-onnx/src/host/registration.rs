//! The operators as ONNX Runtime wants them described, and their kernels.

use std::ffi::{CStr, CString, c_void};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use ort_sys::ONNXTensorElementDataType as ElementType;
use ort_sys::OrtCustomOpInputOutputCharacteristic as Arity;
use ort_sys::{
    ORT_API_VERSION, OrtApi, OrtApiBase, OrtCustomOp, OrtCustomOpDomain, OrtKernelContext, OrtKernelInfo,
    OrtMemType, OrtSessionOptions, OrtStatusPtr,
};

use super::{Api, Context, get};
use crate::operators::Kind;
use crate::recipe::Recipe;
use crate::{NANOSECONDS, Result};

/// ONNX Runtime knows only the first field, and passes its address back.
#[repr(C)]
struct Operator {
    description: OrtCustomOp,
    kind: Kind,
}

struct Kernel {
    api: Api,
    kind: Kind,
    recipe: Recipe,
    threads: usize,
}

/// Makes a function of the interface that returns a constant.
macro_rules! constant {
    ($value:expr => $result:ty $(, $argument:ty)?) => {{
        extern "system" fn constant(_: *const OrtCustomOp $(, _: $argument)?) -> $result {
            $value
        }
        Some(constant as _)
    }};
}

fn describe(kind: Kind) -> Operator {
    let description = OrtCustomOp {
        version: ORT_API_VERSION,
        GetName: Some(name),
        GetExecutionProviderType: constant!(ptr::null() => *const std::ffi::c_char),
        GetStartVersion: constant!(1 => i32),
        GetEndVersion: constant!(1 => i32),
        GetInputTypeCount: constant!(1 => usize),
        GetInputType: constant!(ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED => ElementType, usize),
        GetInputCharacteristic: constant!(Arity::INPUT_OUTPUT_VARIADIC => Arity, usize),
        GetInputMemoryType: constant!(OrtMemType::OrtMemTypeDefault => OrtMemType, usize),
        GetVariadicInputMinArity: constant!(1 => i32),
        GetVariadicInputHomogeneity: constant!(0 => i32),
        GetOutputTypeCount: constant!(1 => usize),
        GetOutputType: match kind {
            Kind::Integers => {
                constant!(ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64 => ElementType, usize)
            }
            _ => constant!(ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT => ElementType, usize),
        },
        GetOutputCharacteristic: constant!(Arity::INPUT_OUTPUT_REQUIRED => Arity, usize),
        GetVariadicOutputMinArity: constant!(1 => i32),
        GetVariadicOutputHomogeneity: constant!(1 => i32),
        // The rewriter declares each output's shape in the graph, where symbols have their names.
        InferOutputShapeFn: None,
        CreateKernel: None,
        CreateKernelV2: Some(create),
        KernelCompute: None,
        KernelComputeV2: Some(compute),
        KernelDestroy: Some(destroy),
    };
    Operator { description, kind }
}

/// What `RegisterCustomOpsLibrary` looks for.
///
/// # Safety
/// The arguments are ONNX Runtime's.
#[unsafe(no_mangle)]
unsafe extern "system" fn RegisterCustomOps(
    options: *mut OrtSessionOptions,
    base: *const OrtApiBase,
) -> OrtStatusPtr {
    /// The address of each runtime's functions, and of its domain. Sessions use a domain for as long as they live.
    static DOMAINS: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());

    // SAFETY: a table of functions lives as long as its library. Every version starts with `CreateStatus`.
    let Some(api) = (unsafe { ((*base).GetApi)(ORT_API_VERSION).as_ref() }).map(Api) else {
        // SAFETY: as above.
        return unsafe {
            let create = *((*base).GetApi)(1).cast::<unsafe extern "system" fn(_, _) -> OrtStatusPtr>();
            create(ort_sys::OrtErrorCode::ORT_FAIL, c"eaves: this ONNX Runtime is older than 1.17".as_ptr())
        };
    };
    api.status_of(|| {
        // SAFETY: the options are the caller's.
        if unsafe { is_repeated(api, options) }? {
            return Ok(());
        }
        let (mut domains, runtime) =
            (DOMAINS.lock().unwrap_or_else(PoisonError::into_inner), ptr::from_ref(api.0).addr());
        let domain = match domains.iter().find(|(own, _)| *own == runtime) {
            Some(&(_, domain)) => ptr::with_exposed_provenance_mut(domain),
            None => new_domain(api).inspect(|domain| domains.push((runtime, domain.expose_provenance())))?,
        };
        // SAFETY: the domain is never released, and the options are the caller's.
        unsafe { api.check((api.0.AddCustomOpDomain)(options, domain)) }
    })
}

/// A domain that is added twice is an error. The mark is the options' address, since Python's copies keep only their entries.
///
/// # Safety
/// The options are valid.
unsafe fn is_repeated(api: Api, options: *mut OrtSessionOptions) -> Result<bool> {
    let (key, mark) = (CString::new(format!("eaves.registered.{options:p}"))?, c"1");
    // SAFETY: the caller's promise, and the texts end with zeros.
    unsafe {
        let is_marked = get!(api, HasSessionConfigEntry(options, key.as_ptr()), 0)? != 0;
        if !is_marked {
            api.check((api.0.AddSessionConfigEntry)(options, key.as_ptr(), mark.as_ptr()))?;
        }
        Ok(is_marked)
    }
}

fn new_domain(api: Api) -> Result<*mut OrtCustomOpDomain> {
    // SAFETY: the name ends with a zero, and the descriptions are never freed.
    unsafe {
        let domain = get!(api, CreateCustomOpDomain(c"eaves".as_ptr()), ptr::null_mut())?;
        for kind in Kind::ALL {
            api.check((api.0.CustomOpDomain_Add)(domain, Box::into_raw(Box::new(describe(kind))).cast()))?;
        }
        Ok(domain)
    }
}

unsafe extern "system" fn name(operator: *const OrtCustomOp) -> *const std::ffi::c_char {
    // SAFETY: it is one of `new_domain`'s.
    unsafe { (*operator.cast::<Operator>()).kind.name().as_ptr() }
}

unsafe extern "system" fn create(
    operator: *const OrtCustomOp,
    api: *const OrtApi,
    info: *const OrtKernelInfo,
    kernel: *mut *mut c_void,
) -> OrtStatusPtr {
    // SAFETY: the operator is one of `new_domain`'s, and the table is of the version that it names.
    let (kind, api) = unsafe { ((*operator.cast::<Operator>()).kind, Api(&*api)) };
    // SAFETY: `info` is valid during this call, and the text is written into as many bytes as were asked for.
    api.status_of(|| unsafe {
        let mut size =
            get!(api, KernelInfoGetAttribute_string(info, c"recipe".as_ptr(), ptr::null_mut()), 0)?;
        let mut text = vec![0_u8; size];
        api.check((api.0.KernelInfoGetAttribute_string)(
            info,
            c"recipe".as_ptr(),
            text.as_mut_ptr().cast(),
            &mut size,
        ))?;
        let inputs = get!(api, KernelInfo_GetInputCount(info), 0)?;
        let recipe = Recipe::parse(CStr::from_bytes_until_nul(&text)?.to_str()?, inputs)?;
        // The interface does not tell the size of the session's pool, so the rewriter does where it knows.
        let threads = match get!(api, KernelInfoGetAttribute_int64(info, c"threads".as_ptr()), 0) {
            Ok(threads @ 1..) => threads as usize,
            _ => eaves::default_threads()?,
        };
        *kernel = Box::into_raw(Box::new(Kernel { api, kind, recipe, threads })).cast();
        Ok(())
    })
}

unsafe extern "system" fn compute(kernel: *mut c_void, context: *mut OrtKernelContext) -> OrtStatusPtr {
    // SAFETY: it is one of `create`'s, which concurrent runs only read.
    let (Kernel { api, kind, recipe, threads }, start) =
        (unsafe { &*kernel.cast::<Kernel>() }, Instant::now());
    // SAFETY: the context is valid until this returns.
    let status = api.status_of(|| kind.compute(recipe, &unsafe { Context::new(*api, context, *threads) }?));
    NANOSECONDS.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
    status
}

unsafe extern "system" fn destroy(kernel: *mut c_void) {
    if !kernel.is_null() {
        // SAFETY: it is one of `create`'s, and is not used again.
        drop(unsafe { Box::from_raw(kernel.cast::<Kernel>()) });
    }
}
