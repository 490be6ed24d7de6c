//! The kernels that a target is given, found by running calls on a stand-in for it.

use crate::target::Family;
use crate::{CompileError, Kernel, Target};
use cubecl::CubeKernel;
use turboquant_core::{
    Format, Layout, Masking, Operation, PageTable, PlanSource, Precision, QueryShape, Side,
    Workload,
};
use turboquant_foreign::Recorder;
use turboquant_kernels::{
    Attention, AttentionPlan, CacheBuffers, Chunk, DeviceStep, KernelError, Kernels, Routine, Tier,
    run_tiers,
};
use turboquant_runtime::Request;
use turboquant_runtime::gpu::schedule;
use turboquant_runtime::plans::{Choice, Heads, InvalidInput, Planner, default_plan_of};

const CONTEXT: usize = 8192;
const DECODE_BATCH: usize = 32;
const PREFILL_QUERIES: usize = 512;

/// The kernels of a decode step at 32 × 8K and at 1 × 8K, of a prefill of 512 queries, and of a dense copy. Attention
/// has one for each routine that the target offers. An ageing format has these for each tier, and any that serve both.
/// Without a `precision`, tensors are bf16 where the target has that.
///
/// # Errors
/// If the heads are not valid, or not even the portable routine fits the target.
pub fn kernels(
    target: Target,
    format: Format,
    heads: Heads,
    precision: Option<Precision>,
) -> Result<Vec<Kernel>, CompileError> {
    let (device, whole) = (target.recorder(), heads.layout(format.recent())?);
    let layouts = Layout::tiers(format, whole.shape(), None, whole.variant())
        .map_err(InvalidInput::because)?;
    let layer = |prefix, layout| {
        let mut kernels = Kernels::new(&device.client, layout)?;
        if target.family == Family::Spirv {
            kernels = kernels.with_cooperative_mma();
        }
        let precision = precision.unwrap_or(kernels.capabilities().usual_precision());
        let planner = Planner::shipped(&kernels);
        Ok::<_, KernelError>(Layer { prefix, kernels, planner, heads, precision })
    };
    let mut search = Search { target, device: &device, found: Vec::new() };
    if let [recent, old] = layouts[..] {
        let tiers = [layer("recent-", recent)?, layer("old-", old)?];
        tiers.iter().try_for_each(|tier| search.layer(tier))?;
        search.both(&tiers)?;
    } else {
        search.layer(&layer("", whole)?)?;
    }
    Ok(search.found)
}

/// Or one tier of it.
struct Layer {
    /// Of its kernels' names.
    prefix: &'static str,
    kernels: Kernels,
    planner: Planner,
    heads: Heads,
    precision: Precision,
}

/// The buffers of a call on a layer.
struct Call<'a> {
    layer: &'a Layer,
    workload: Workload,
    table: PageTable,
    cache: CacheBuffers,
    chunk: Chunk,
    attention: Attention,
}

impl<'a> Call<'a> {
    fn new(
        device: &Recorder,
        layer: &'a Layer,
        sequences: usize,
        tokens: usize,
    ) -> Result<Self, KernelError> {
        let Layer { ref kernels, heads, precision, .. } = *layer;
        let table = PageTable::interleaved(sequences, kernels.layout().pages_for(CONTEXT))
            .expect("it has pages");
        let [pages, exact] = kernels
            .cache_bytes(table.pool_pages(), sequences, precision)?
            .map(|bytes| device.client.empty(bytes));
        let tensor =
            |count, dim| kernels.allocate("a tensor", [sequences, count, tokens, dim], precision);
        let attention = Attention::new(
            tensor(heads.query, heads.query_dim())?,
            tensor(heads.query, heads.value_dim())?,
            1.0,
        );
        let chunk = Chunk {
            keys: tensor(heads.kv, heads.dim)?,
            values: tensor(heads.kv, heads.value_dim())?,
            queries: Some(attention.queries.clone()),
        };
        let queries =
            QueryShape { group: heads.query / heads.kv, tokens, masking: Masking::Causal };
        let workload = Workload { sequences, context: CONTEXT, queries, precision };
        let cache = CacheBuffers { pages, exact, precision };
        Ok(Self { layer, workload, table, cache, chunk, attention })
    }

    fn choice(&self) -> Result<Choice<AttentionPlan>, KernelError> {
        self.layer.planner.attention(&self.layer.kernels, self.workload)
    }

    fn step(&self, plan: AttentionPlan, operation: Operation) -> Result<DeviceStep, KernelError> {
        let Workload { sequences, queries: QueryShape { tokens, .. }, precision, .. } =
            self.workload;
        let in_step = |sequence| self.table.in_step(sequence, CONTEXT - tokens, 0..tokens);
        let request =
            Request { sequences: (0..sequences).map(in_step).collect(), operation, precision };
        let mut planned = schedule(&self.layer.kernels, &request, &self.layer.planner)?;
        for part in &mut planned.parts {
            part.attention = part.attention.and(Some(plan));
            part.splits.iter_mut().for_each(|(_, splits)| *splits = plan.splits);
        }
        self.layer.kernels.step(&request.sequences, &planned, None)
    }

    fn forward_step(&self, plan: AttentionPlan) -> Result<DeviceStep, KernelError> {
        self.step(plan, Operation::Forward { group: self.workload.queries.group })
    }

    fn forward(&self, plan: AttentionPlan) -> Result<(), KernelError> {
        let (chunk, attention) = (Some(&self.chunk), Some(&self.attention));
        self.layer.kernels.run(&self.forward_step(plan)?, &self.cache, chunk, attention)
    }

    /// So the store has a launch of its own whatever the heads.
    fn append_then_attend(&self, plan: AttentionPlan) -> Result<(), KernelError> {
        let (kernels, QueryShape { group, masking, .. }) =
            (&self.layer.kernels, self.workload.queries);
        kernels.run(&self.step(plan, Operation::Append)?, &self.cache, Some(&self.chunk), None)?;
        let attend = self.step(plan, Operation::Attend { group, masking })?;
        kernels.run(&attend, &self.cache, None, Some(&self.attention))
    }
}

struct Search<'a> {
    target: Target,
    device: &'a Recorder,
    found: Vec<Kernel>,
}

impl Search<'_> {
    /// A kernel that has no plan.
    fn kernel(&self, layer: &Layer, name: &str, code: Box<dyn CubeKernel>) -> Kernel {
        Kernel {
            name: format!("{}{name}", layer.prefix),
            plan: None,
            source: PlanSource::Heuristic,
            is_default: true,
            target: self.target,
            layout: layer.kernels.layout(),
            step_tokens: None,
            code,
        }
    }

    fn routine(
        &self,
        layer: &Layer,
        call: &str,
        code: Box<dyn CubeKernel>,
        plan: AttentionPlan,
        default: &Choice<AttentionPlan>,
    ) -> Kernel {
        let is_default = plan == default.plan;
        Kernel {
            plan: Some(plan),
            source: if is_default { default.source.clone() } else { PlanSource::Heuristic },
            is_default,
            step_tokens: layer.kernels.check_plan(plan).ok().map(|footprint| footprint.step_tokens),
            ..self.kernel(layer, &format!("{call}-{}", plan.routine), code)
        }
    }

    fn add(&mut self, new: Kernel) {
        if !self.found.iter().any(|old| old.code.id() == new.code.id() && old.plan == new.plan) {
            self.found.push(new);
        }
    }

    fn layer(&mut self, layer: &Layer) -> Result<(), KernelError> {
        self.each_routine("decode", &Call::new(self.device, layer, DECODE_BATCH, 1)?)?;

        // A step has a kernel of its own only where the routine also stores and merges.
        let step = Call::new(self.device, layer, 1, 1)?;
        let default = step.choice()?;
        step.forward(default.plan)?;
        if let Ok([code]) = <[_; 1]>::try_from(self.device.launched()) {
            self.add(self.routine(layer, "step", code, default.plan, &default));
        }

        self.each_routine("prefill", &Call::new(self.device, layer, 1, PREFILL_QUERIES)?)
    }

    fn each_routine(&mut self, name: &str, call: &Call) -> Result<(), KernelError> {
        let (layer, default) = (call.layer, call.choice()?);
        let (kernels, is_long) = (&layer.kernels, call.workload.queries.tokens > 1);
        let others = Routine::ALL
            .iter()
            .filter(|&&routine| {
                routine != default.plan.routine && (!routine.is_staged() || is_long)
            })
            .filter_map(|&routine| default_plan_of(kernels, routine, call.workload).ok());
        for plan in [default.plan].into_iter().chain(others) {
            if is_long {
                call.forward(plan)?;
            } else {
                call.append_then_attend(plan)?;
            }
            let mut launched = self.device.launched();
            let pack =
                (kernels.capabilities().has_few_bindings()).then(|| ("pack", launched.remove(0)));
            // Only a long chunk of protected keys has that launch, which comes first.
            let balance = (is_long && kernels.layout().format().protects_keys())
                .then(|| ("balance", launched.remove(0)));
            // A staged routine runs once for each slab, and once more for its splits.
            let (routine, before_or_after) =
                if plan.routine.is_staged() { (2, "expand") } else { (1, "merge") };
            self.add(self.routine(layer, name, launched.remove(routine), plan, &default));
            if plan == default.plan {
                let commit = is_long.then(|| ("commit", launched.remove(launched.len() - 1)));
                let roles = ["store", before_or_after].into_iter().zip(launched);
                for (role, code) in roles.chain(commit).chain(balance).chain(pack) {
                    self.add(self.kernel(layer, &format!("{name}-{role}"), code));
                }
            }
        }
        let step = call.forward_step(default.plan)?;
        kernels.dequantize(&step, &call.cache, Side::Keys, 0, &call.chunk.keys)?;
        for code in self.device.launched() {
            self.add(self.kernel(layer, "dequantize", code));
        }
        Ok(())
    }

    /// The store and the decode that serve both tiers, if the target has those.
    fn both(&mut self, [recent, old]: &[Layer; 2]) -> Result<(), KernelError> {
        let call = |layer| Call::new(self.device, layer, DECODE_BATCH, 1);
        let calls = [call(recent)?, call(old)?];
        let default = calls[1].choice()?;
        let steps =
            [calls[0].forward_step(calls[0].choice()?.plan)?, calls[1].forward_step(default.plan)?];
        let tiers = [0, 1].map(|tier| Tier {
            kernels: &calls[tier].layer.kernels,
            step: &steps[tier],
            cache: &calls[tier].cache,
        });
        let mut attention = calls[0].attention.clone();
        let rows = [DECODE_BATCH, old.heads.query, 1, 1];
        attention.log_sum_exp = Some(old.kernels.allocate("a tensor", rows, Precision::F32)?);
        run_tiers(tiers, Some(&calls[0].chunk), &attention)?;

        let mut launched = self.device.launched();
        launched.retain(|code| code.name().contains("::tiers::"));
        if let Ok([store, decode]) = <[_; 2]>::try_from(launched) {
            let store = self.kernel(old, "", store);
            self.add(Kernel { name: "both-decode-store".into(), ..store });
            let decode = self.routine(old, "", decode, default.plan, &default);
            self.add(Kernel { name: format!("both-decode-{}", default.plan.routine), ..decode });
        }
        Ok(())
    }
}
