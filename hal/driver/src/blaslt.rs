//! The vendors' multiply libraries, which have one C interface under different names and numbers.
//!
//! They store matrices column by column. A matrix stored row by row is its own transpose to them, so each
//! call swaps the factors: the transpose of `a * b` is the transpose of `b` times that of `a`.

use std::ffi::c_void;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::{Library, written};
use symgpu_hal::raw::{
    Activation, MatmulAlgorithm, MatmulOperands, MatmulProblem, MatrixLayout, Ordinal, RawStream, Scalar,
};
use symgpu_hal::{Error, ErrorKind, Pod, Result};

const ALGORITHMS: usize = 8;
/// A search result is an algorithm, then its workspace, its status and three more words.
const RESULT_TAIL: usize = 4;
const MOST_WORKSPACE_PREFERENCE: u32 = 1;

const EPILOGUE_PLAIN: u32 = 1;
const EPILOGUE_RELU: u32 = 2;
const EPILOGUE_BIAS: u32 = 4;
const EPILOGUE_GELU: u32 = 32;
const EPILOGUE_KEEP_INPUT: u32 = 128;

/// The names and numbers in which one library differs from another. Start from the default.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct MatmulDialect {
    /// What precedes `Matmul` in the name of that function.
    pub prefix: &'static str,
    /// The size of an algorithm, in 64-bit words: at most 8.
    pub algorithm_words: usize,
    /// Whether a handle holds state that two streams cannot share.
    pub handle_for_each_stream: bool,
    /// The statuses for a problem that it cannot solve.
    pub unsupported: &'static [i32],
    /// The status for a failed allocation.
    pub out_of_memory: i32,
    /// The compute types for f32 and for TF32.
    pub compute: [u32; 2],
    /// The operations for a factor as it is and transposed.
    pub operation: [u32; 2],
    /// A layout's attributes for the batch count and stride.
    pub batch: [u32; 2],
    /// A multiply's attributes for the operations on its two factors.
    pub transpose: [u32; 2],
    /// A multiply's attribute for the epilogue.
    pub epilogue: u32,
    /// A multiply's attributes for the bias's address and type.
    pub bias: [u32; 2],
    /// A multiply's attributes for the pre-activation's address, leading dimension and batch stride.
    pub pre_activation: [u32; 3],
    /// A search's attributes for the alignment of the four matrices, if it has them.
    pub alignment: Option<[u32; 4]>,
    /// A search's attribute and value that keep partial sums in f32, if it needs one.
    pub wide_sums: Option<[u32; 2]>,
}

/// An object of the library.
type Object = usize;
type Destroy = unsafe extern "C" fn(Object) -> i32;
type Set = unsafe extern "C" fn(Object, u32, *const c_void, usize) -> i32;
#[rustfmt::skip]
type Search = unsafe extern "C" fn(
    Object, Object, Object, Object, Object, Object, Object, i32, *mut u64, *mut i32,
) -> i32;
#[rustfmt::skip]
type Multiply = unsafe extern "C" fn(
    Object, Object, *const f32, u64, Object, u64, Object, *const f32, u64, Object, u64, Object,
    *const u64, u64, usize, u64,
) -> i32;

/// How to change and destroy one kind of object.
#[derive(Clone, Copy, Debug)]
struct Class {
    set: Set,
    destroy: Destroy,
}

/// A loaded multiply library, which does the work of [`Matmul`](symgpu_hal::raw::Matmul) for a backend.
///
/// The device that a call names is current on the calling thread.
#[derive(Debug)]
pub struct MatmulLibrary {
    dialect: MatmulDialect,
    create_handle: unsafe extern "C" fn(*mut Object) -> i32,
    create_layout: unsafe extern "C" fn(*mut Object, u32, u64, u64, i64) -> i32,
    create_operation: unsafe extern "C" fn(*mut Object, u32, u32) -> i32,
    create_preference: unsafe extern "C" fn(*mut Object) -> i32,
    layout: Class,
    operation: Class,
    preference: Class,
    search: Search,
    multiply: Multiply,
    /// By device and stream. They are never destroyed, as that waits for the device.
    handles: Mutex<FxHashMap<(Ordinal, Option<u64>), Object>>,
}

struct Owned<'a> {
    library: &'a MatmulLibrary,
    class: Class,
    object: Object,
}

impl Owned<'_> {
    fn set<T: Pod>(&self, attribute: u32, value: T) -> Result<()> {
        // SAFETY: the object is live, and the library checks the size against the attribute.
        let status =
            unsafe { (self.class.set)(self.object, attribute, (&raw const value).cast(), size_of::<T>()) };
        self.library.check("SetAttribute", status)
    }
}

impl Drop for Owned<'_> {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and queued work does not refer to it.
        unsafe { (self.class.destroy)(self.object) };
    }
}

/// An operation, and the layouts of its two factors, its addend and its result.
type Description<'a> = (Owned<'a>, [Owned<'a>; 4]);

fn data_type(scalar: Scalar) -> u32 {
    match scalar {
        Scalar::F32 => 0,
        Scalar::F16 => 2,
        Scalar::BF16 => 14,
        // The library refuses a type that it does not know.
        _ => u32::MAX,
    }
}

/// The four matrices in the library's order.
fn layouts(problem: &MatmulProblem) -> [MatrixLayout; 4] {
    [problem.b, problem.a, problem.addend.unwrap_or(problem.out), problem.out]
}

impl MatmulLibrary {
    /// Finds the functions.
    ///
    /// # Safety
    ///
    /// `dialect` describes `library`.
    pub unsafe fn new(library: &Library, dialect: MatmulDialect) -> Result<Self> {
        let name = |function: &str| format!("{}{function}", dialect.prefix);
        // SAFETY: the caller vouches for the library.
        unsafe {
            let class = |class: &str| {
                let set = library.function(&name(&format!("{class}SetAttribute")))?;
                Ok::<_, Error>(Class { set, destroy: library.function(&name(&format!("{class}Destroy")))? })
            };
            Ok(Self {
                dialect,
                create_handle: library.function(&name("Create"))?,
                create_layout: library.function(&name("MatrixLayoutCreate"))?,
                create_operation: library.function(&name("MatmulDescCreate"))?,
                create_preference: library.function(&name("MatmulPreferenceCreate"))?,
                layout: class("MatrixLayout")?,
                operation: class("MatmulDesc")?,
                preference: class("MatmulPreference")?,
                search: library.function(&name("MatmulAlgoGetHeuristic"))?,
                multiply: library.function(&name("Matmul"))?,
                handles: Mutex::default(),
            })
        }
    }

    /// The library's handle for a device.
    pub fn handle(&self, device: Ordinal) -> Result<usize> {
        self.handle_for(device, None)
    }

    /// Does the work of [`Matmul::matmul_algorithms`](symgpu_hal::raw::Matmul::matmul_algorithms).
    pub fn algorithms(
        &self,
        device: Ordinal,
        problem: &MatmulProblem,
        most_workspace: usize,
    ) -> Result<Vec<MatmulAlgorithm>> {
        let fits_gelu = |layout: MatrixLayout| (layout.leading | layout.batch_stride).is_multiple_of(8);
        // For ReLU the libraries keep a mask of bits, not the values.
        if problem.pre_activation.is_some_and(|it| problem.activation != Activation::Gelu || !fits_gelu(it)) {
            return Ok(Vec::new());
        }
        match self.search(device, problem, most_workspace) {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(Vec::new()),
            outcome => outcome,
        }
    }

    /// Does the work of [`Matmul::matmul`](symgpu_hal::raw::Matmul::matmul).
    ///
    /// # Safety
    ///
    /// As for that method.
    pub unsafe fn multiply(
        &self,
        stream: RawStream,
        problem: &MatmulProblem,
        algorithm: &MatmulAlgorithm,
        operands: &MatmulOperands,
    ) -> Result<()> {
        let handle =
            self.handle_for(stream.device, self.dialect.handle_for_each_stream.then_some(stream.id))?;
        let (operation, [first, second, addend, out]) =
            self.describe(problem, operands.bias, operands.pre_activation)?;
        // SAFETY: the caller's promise.
        let status = unsafe {
            (self.multiply)(
                handle,
                operation.object,
                &operands.alpha,
                operands.b,
                first.object,
                operands.a,
                second.object,
                &operands.beta,
                problem.addend.map_or(operands.out, |_| operands.addend),
                addend.object,
                operands.out,
                out.object,
                algorithm.id.as_ptr(),
                operands.workspace,
                algorithm.workspace,
                stream.id,
            )
        };
        self.check("Matmul", status)
    }

    fn search(
        &self,
        device: Ordinal,
        problem: &MatmulProblem,
        most_workspace: usize,
    ) -> Result<Vec<MatmulAlgorithm>> {
        let handle = self.handle(device)?;
        // A search reads the alignment off these two addresses, and does not follow them.
        let stand_in = |layout: Option<MatrixLayout>| layout.map_or(0, |it| it.alignment as u64);
        let (operation, matrices) =
            self.describe(problem, stand_in(problem.bias), stand_in(problem.pre_activation))?;
        // SAFETY: the call only writes its result.
        let preference = self.create(self.preference, |made| unsafe { (self.create_preference)(made) })?;
        preference.set(MOST_WORKSPACE_PREFERENCE, most_workspace as u64)?;
        for (attribute, layout) in self.dialect.alignment.into_iter().flatten().zip(layouts(problem)) {
            preference.set(attribute, layout.alignment as u32)?;
        }
        if let Some([attribute, value]) = self.dialect.wide_sums {
            preference.set(attribute, value)?;
        }
        let (words, [a, b, c, d]) = (self.dialect.algorithm_words, matrices.each_ref().map(|it| it.object));
        let (mut results, mut found) = (vec![0; ALGORITHMS * (words + RESULT_TAIL)], 0);
        let (wanted, array) = (ALGORITHMS as i32, results.as_mut_ptr());
        // SAFETY: the objects are live, and the array holds as many results as are asked for.
        let status = unsafe {
            (self.search)(handle, operation.object, a, b, c, d, preference.object, wanted, array, &mut found)
        };
        self.check("MatmulAlgoGetHeuristic", status)?;
        let results = results.chunks(words + RESULT_TAIL).take(found as usize);
        let algorithms = results.filter(|result| result[words + 1] as u32 == 0).map(|result| {
            let mut algorithm = MatmulAlgorithm::default();
            algorithm.workspace = result[words] as usize;
            algorithm.id[..words].copy_from_slice(&result[..words]);
            algorithm
        });
        Ok(algorithms.collect())
    }

    fn describe(&self, problem: &MatmulProblem, bias: u64, pre_activation: u64) -> Result<Description<'_>> {
        let dialect = &self.dialect;
        let (compute, scale) = (dialect.compute[usize::from(problem.tf32)], data_type(Scalar::F32));
        // SAFETY: the call only writes its result.
        let operation =
            self.create(self.operation, |made| unsafe { (self.create_operation)(made, compute, scale) })?;
        for (attribute, factor) in dialect.transpose.into_iter().zip(layouts(problem)) {
            operation.set(attribute, dialect.operation[usize::from(factor.transposed)])?;
        }
        let mut epilogue = match problem.activation {
            Activation::None => 0,
            Activation::Relu => EPILOGUE_RELU,
            Activation::Gelu => EPILOGUE_GELU,
            other => return Err(Error::unsupported(format!("the library has no {other:?} epilogue"))),
        };
        if let Some(layout) = problem.bias {
            epilogue |= EPILOGUE_BIAS;
            operation.set(dialect.bias[0], bias)?;
            operation.set(dialect.bias[1], data_type(layout.scalar))?;
        }
        if let Some(layout) = problem.pre_activation {
            epilogue |= EPILOGUE_KEEP_INPUT;
            let values = [pre_activation, layout.leading as u64, layout.batch_stride as u64];
            dialect
                .pre_activation
                .into_iter()
                .zip(values)
                .try_for_each(|(at, value)| operation.set(at, value))?;
        }
        operation.set(dialect.epilogue, epilogue.max(EPILOGUE_PLAIN))?;
        let [a, b, c, d] = layouts(problem).map(|layout| self.matrix(&layout, problem.batch));
        Ok((operation, [a?, b?, c?, d?]))
    }

    fn matrix(&self, layout: &MatrixLayout, batch: usize) -> Result<Owned<'_>> {
        let (height, width, leading) = (layout.columns as u64, layout.rows as u64, layout.leading as i64);
        // SAFETY: the call only writes its result.
        let matrix = self.create(self.layout, |made| unsafe {
            (self.create_layout)(made, data_type(layout.scalar), height, width, leading)
        })?;
        if batch > 1 {
            matrix.set(self.dialect.batch[0], batch as i32)?;
            matrix.set(self.dialect.batch[1], layout.batch_stride as i64)?;
        }
        Ok(matrix)
    }

    fn handle_for(&self, device: Ordinal, stream: Option<u64>) -> Result<Object> {
        let mut handles = self.handles.lock();
        if let Some(&handle) = handles.get(&(device, stream)) {
            return Ok(handle);
        }
        // SAFETY: the call only writes its result.
        let handle = written(|made| self.check("Create", unsafe { (self.create_handle)(made) }))?;
        handles.insert((device, stream), handle);
        Ok(handle)
    }

    fn create(&self, class: Class, create: impl FnOnce(*mut Object) -> i32) -> Result<Owned<'_>> {
        Ok(Owned { library: self, class, object: written(|made| self.check("Create", create(made)))? })
    }

    fn check(&self, call: &str, status: i32) -> Result<()> {
        let (kind, meaning) = match status {
            0 => return Ok(()),
            _ if self.dialect.unsupported.contains(&status) => {
                (ErrorKind::Unsupported, "it cannot solve this problem")
            }
            _ if status == self.dialect.out_of_memory => {
                (ErrorKind::OutOfMemory, "it is out of memory; free some")
            }
            _ => (ErrorKind::Driver, "turn on that library's logging for the cause"),
        };
        let cause = format!("{call} failed in {}: {meaning}", self.dialect.prefix);
        Err(Error::new(kind, cause).with_vendor_code(status))
    }
}
