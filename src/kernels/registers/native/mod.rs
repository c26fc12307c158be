//! Native code for register programs, by Cranelift.
//!
//! The environment variable `GRADTAPE_JIT` (`always` or `never`) overrides the choice of when to make it.

mod pairs;
mod translation;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};

use cranelift_codegen::isa::OwnedTargetIsa;
use cranelift_codegen::settings::{self, Configurable};
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::Module;

use super::instruction::{Buffers, Listing};
use super::interpreter::interpret;

/// Compiling a program takes about as long as interpreting so many steps of it.
const STEPS_WORTH_COMPILING: u64 = 4096;
/// Allocating registers can take time that grows with the square of a program's length.
const MOST_INSTRUCTIONS: usize = 8192;

/// Takes the arguments, the bits of each register that is a constant, and the buffers.
type Entry = unsafe extern "C" fn(*const u64, *const u64, *mut Buffers) -> u64;

/// Interprets a program until that has cost as much as compiling it would, and then compiles it.
#[derive(Default)]
pub(super) struct Tiers {
    steps: AtomicU64,
    native: OnceLock<Option<Native>>,
}

impl Tiers {
    /// Whether the program ran to its end, or `None` if it is left to the interpreter.
    ///
    /// # Safety
    /// As for [`RegisterProgram::run`](super::RegisterProgram::run), and the listing must always be the same.
    pub(super) unsafe fn run(&self, listing: &Listing, arguments: &[u64], buffers: &mut Buffers) -> Option<bool> {
        if listing.instructions.len() > MOST_INSTRUCTIONS {
            return None;
        }
        let allowed = steps_before_compiling()?.saturating_sub(self.steps.load(Relaxed));
        if allowed > 0 {
            let mut left = allowed;
            // SAFETY: the caller's.
            let ending = unsafe { interpret(listing, arguments, buffers, &mut left) };
            self.steps.fetch_add(allowed - left, Relaxed);
            if ending.is_some() {
                return ending;
            }
        }
        let native = self.native.get_or_init(|| Native::new(listing)).as_ref()?;
        // SAFETY: the caller's. The code lives as long as `native`.
        Some(unsafe { (native.entry)(arguments.as_ptr(), native.constants.as_ptr(), buffers) } != 0)
    }
}

fn steps_before_compiling() -> Option<u64> {
    static STEPS: LazyLock<Option<u64>> =
        LazyLock::new(|| match &*std::env::var_os("GRADTAPE_JIT").unwrap_or_default().to_string_lossy() {
            "" => Some(STEPS_WORTH_COMPILING),
            "always" => Some(0),
            "never" => None,
            other => panic!("GRADTAPE_JIT is {other:?}, but must be always or never"),
        });
    *STEPS
}

struct Native {
    entry: Entry,
    constants: Vec<u64>,
    _memory: Executable,
}

impl Native {
    /// `None` if Cranelift does not know this CPU, or the system does not let memory be made executable.
    fn new(listing: &Listing) -> Option<Self> {
        let builder = JITBuilder::with_isa(host()?, cranelift_module::default_libcall_names());
        let mut memory = Executable(Mutex::new(Some(JITModule::new(builder))));
        let module = memory.module().as_mut()?;
        let mut context = module.make_context();
        translation::translate(listing, &mut context.func);
        let function = module.declare_anonymous_function(&context.func.signature).ok()?;
        let defined = module.define_function(function, &mut context);
        debug_assert!(!matches!(defined, Err(cranelift_module::ModuleError::Compilation(_))), "{defined:?}");
        defined.ok()?;
        module.finalize_definitions().ok()?;
        // SAFETY: `translate` gave it this signature, in the host's calling convention.
        let entry = unsafe { std::mem::transmute::<*const u8, Entry>(module.get_finalized_function(function)) };
        Some(Self {
            entry,
            constants: listing.constants.iter().map(|bits| bits.unwrap_or(0)).collect(),
            _memory: memory,
        })
    }
}

/// Frees its code, which a module would leak. The mutex only makes it `Sync`.
struct Executable(Mutex<Option<JITModule>>);

impl Executable {
    fn module(&mut self) -> &mut Option<JITModule> {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        if let Some(module) = self.module().take() {
            // SAFETY: the code runs only while the `Native` that holds this is borrowed.
            unsafe { module.free_memory() };
        }
    }
}

fn host() -> Option<OwnedTargetIsa> {
    // The builder has already done what Cranelift's optimiser would.
    const FLAGS: [(&str, &str); 4] = [
        ("opt_level", "none"),
        ("enable_verifier", if cfg!(debug_assertions) { "true" } else { "false" }),
        ("enable_probestack", "true"),
        ("probestack_strategy", "inline"),
    ];
    static HOST: LazyLock<Option<OwnedTargetIsa>> = LazyLock::new(|| {
        let mut flags = settings::builder();
        FLAGS.iter().for_each(|(name, value)| flags.set(name, value).expect("Cranelift has this setting"));
        cranelift_native::builder().ok()?.finish(settings::Flags::new(flags)).ok()
    });
    HOST.clone()
}
