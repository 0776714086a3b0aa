//! Calls under an allocator that counts and fails. It is global, so this is a program of its own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use eaves::probe::Profile;
use eaves::{
    DType, ErrorKind, Executor, Gradients, KvCache, Options, Outputs, Prepared, Result, Saved, View, ViewMut,
    bf16,
};

thread_local! {
    /// How many more allocations succeed.
    static GRANTS: Cell<usize> = const { Cell::new(usize::MAX) };
    static HELD: Cell<isize> = const { Cell::new(0) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
    static ASKED: Cell<usize> = const { Cell::new(0) };
}

struct Meter;

// SAFETY: it passes each request to the system's allocator, or refuses it.
unsafe impl GlobalAlloc for Meter {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some(grants) = GRANTS.get().checked_sub(1) else { return std::ptr::null_mut() };
        GRANTS.set(grants);
        ASKED.set(ASKED.get() + layout.size());
        HELD.set(HELD.get() + layout.size() as isize);
        PEAK.set(PEAK.get().max(HELD.get()));
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.set(HELD.get() - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static METER: Meter = Meter;

/// Four workers on the calling thread, whose allocations alone are metered.
struct Inline;

impl Executor for Inline {
    fn threads(&self) -> usize {
        4
    }

    fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync)) {
        (0..workers).for_each(work);
    }
}

fn options() -> Options<'static> {
    Options::new().executor(&Inline)
}

fn ones(shape: &[usize]) -> View<'static> {
    View::strided(&[1_f32], 0, shape, &[0; 4][..shape.len()]).unwrap()
}

/// On a new thread, which has no scratch memory left from an earlier call.
fn afresh<T: Send>(body: &mut (dyn FnMut() -> T + Send)) -> T {
    eaves::default_backend().and(eaves::default_threads()).unwrap();
    std::thread::scope(|scope| scope.spawn(body).join().unwrap())
}

/// Lets memory run out at each allocation in turn, until `call` gets all that it needs.
#[track_caller]
fn starve(call: &mut (dyn FnMut() -> Result<()> + Send)) {
    for grants in 0.. {
        let outcome = afresh(&mut || {
            GRANTS.set(grants);
            let outcome = call();
            GRANTS.set(usize::MAX);
            outcome
        });
        let Err(error) = outcome else { return assert!(grants > 0, "nothing was allocated") };
        assert!(error.kind() == ErrorKind::OutOfMemory && error.to_string().contains("allocate"), "{error}");
    }
}

#[test]
fn any_allocation_of_a_call_may_fail() {
    for (queries, keys) in [(1, 3000), (150, 300)] {
        let (shape, rows) = ([2, 2, queries, 16], [2, 2, queries, 2]);
        let (q, k, bias) = (ones(&shape), ones(&[2, 1, keys, 16]), ones(&[queries, keys]));
        let (mut out, mut stats) = (vec![0_f32; 64 * queries], vec![0_f32; 8 * queries]);
        let o = options().bias(&bias).sinks(&[f64::NEG_INFINITY; 2]);
        starve(&mut || {
            let outputs =
                Outputs::new(ViewMut::new(&mut out, &shape)?).stats(ViewMut::new(&mut stats, &rows)?);
            eaves::attention(&q, &k, &k, outputs, &o)
        });
        assert!(out.iter().all(|value| (value - 1.0).abs() < 1e-5));

        starve(&mut || {
            Prepared::new(&q, &k, &k, &o)?.attention(&q, &k, &k, ViewMut::new(&mut out, &shape)?, &o)
        });

        let (stats, mut d_v, mut d_sinks) =
            (View::new(&stats, &rows).unwrap(), vec![bf16::NAN; 32 * keys], [0.0; 2]);
        starve(&mut || {
            let wanted = Gradients::new().v(ViewMut::new(&mut d_v, k.shape())?).sinks(&mut d_sinks);
            eaves::backward(&Saved::new(&q, &k, &k, &q, &stats, &q), wanted, &o)
        });
        assert!(d_v.iter().all(|value| (value.to_f32() * keys as f32 / queries as f32 - 2.0).abs() < 0.02));

        let (outs, lses, mut lse) =
            (vec![q.clone(); 3], vec![ones(&shape[..3]); 3], vec![0_f32; 4 * queries]);
        starve(&mut || {
            eaves::merge(
                &outs,
                &lses,
                ViewMut::new(&mut out, &shape)?,
                ViewMut::new(&mut lse, &shape[..3])?,
                &o,
            )
        });
    }
}

#[test]
fn a_cache_that_runs_out_of_memory_is_as_it_was() {
    let new = || KvCache::new(2, 1, 4, 4, DType::F16)?.with_scales(Some(&[2.0]), None);
    starve(&mut || new().map(drop));
    let (mut cache, tokens) = (new().unwrap(), ones(&[2, 1, 200, 4]));
    type Change<'a> = &'a (dyn Fn(&mut KvCache) -> Result<()> + Sync);
    let changes: [Change<'_>; 5] = [
        &|cache| cache.append(&tokens, &tokens, Some(&[200, 70])),
        &|cache| cache.reorder(&[1, 1]),
        &|cache| cache.append(&tokens, &tokens, None),
        &|cache| cache.crop(&[260, 5]),
        &|cache| cache.try_clone().map(|copy| *cache = copy),
    ];
    for change in changes {
        let before = (cache.lengths().to_vec(), cache.bytes());
        starve(&mut || {
            change(&mut cache)
                .inspect_err(|_| assert!(cache.lengths() == before.0 && cache.bytes() == before.1))
        });
    }
    let (mut out, mut k, mut v) = ([0_f32; 8], [0_f32; 2080], [0_f32; 2080]);
    starve(&mut || cache.attend(&ones(&[2, 1, 1, 4]), ViewMut::new(&mut out, &[2, 1, 1, 4])?, &options()));
    starve(&mut || {
        cache.read(ViewMut::new(&mut k, &[2, 1, 260, 4])?, ViewMut::new(&mut v, &[2, 1, 260, 4])?)
    });
    assert!(out.iter().all(|value| (value - 1.0).abs() < 1e-6));
    assert_eq!([k, v].map(|real| real.iter().sum::<f32>()), [265.0 * 4.0; 2]);
}

#[test]
fn shared_pages_are_freed_with_their_last_holder() {
    let (tokens, mut cache) = (ones(&[1, 1, 200, 4]), KvCache::new(1, 1, 4, 4, DType::F32).unwrap());
    cache.append(&tokens, &tokens, None).unwrap();
    let (pages, mut copy) = (cache.bytes() as isize, cache.clone());
    let held = HELD.get();
    cache.crop(&[0]).unwrap();
    assert_eq!(HELD.get(), held);
    copy.crop(&[0]).unwrap();
    assert!(HELD.get() <= held - pages);
}

/// Ten times the job may hold, allocate and compute little more than ten times as much.
#[track_caller]
fn assert_linear(size: usize, job: &(dyn Fn(usize, Options<'_>) -> Result<()> + Sync)) {
    let [usual, tenfold] = [size, 10 * size].map(|size| {
        afresh(&mut || {
            let profile = Profile::new();
            job(size, options().profile(&profile)).unwrap();
            [PEAK.get() as f64, ASKED.get() as f64, profile.loops().iter().map(|each| each.operations).sum()]
        })
    });
    assert!(
        usual.iter().zip(tenfold).all(|(usual, tenfold)| tenfold <= 11.0 * usual),
        "{usual:?} grew to {tenfold:?}"
    );
}

fn train(q: &[usize], k: &[usize], options: &Options<'_>) -> Result<()> {
    let rows = [&q[..q.len() - 1], &[2]].concat();
    let [mut out, mut stats, mut d_k] = [q, &rows, k].map(|shape| vec![0_f32; shape.iter().product()]);
    let (q, k) = (ones(q), ones(k));
    let outputs = Outputs::new(ViewMut::new(&mut out, q.shape())?).stats(ViewMut::new(&mut stats, &rows)?);
    eaves::attention(&q, &k, &k, outputs, options)?;
    let wanted = Gradients::new().k(ViewMut::new(&mut d_k, k.shape())?);
    eaves::backward(&Saved::new(&q, &k, &k, &q, &View::new(&stats, &rows)?, &q), wanted, options)
}

#[test]
fn ten_times_the_job_costs_ten_times_as_much() {
    assert_linear(200, &|items, o| train(&[items, 2, 5, 8], &[items, 1, 9, 8], &o));
    assert_linear(200, &|heads, o| train(&[1, heads, 5, 8], &[1, heads, 9, 8], &o));
    assert_linear(10_000, &|keys, o| train(&[4, 1, 8], &[1, keys, 8], &o));
    assert_linear(10_000, &|queries, o| train(&[queries, 8], &[9, 8], &o));
    assert_linear(200, &|items, o| {
        let ends: Vec<i64> = (0..=items as i64).map(|item| 7 * item).collect();
        train(&[7 * items, 2, 8], &[7 * items, 2, 8], &o.varlen(&ends, &ends))
    });
    assert_linear(20_000, &|tokens, o| {
        let (x, mut out) = (ones(&[tokens, 8]), vec![0_f32; tokens * 8]);
        eaves::attention(&x, &x, &x, ViewMut::new(&mut out, x.shape())?, &o.window(Some(16), Some(0)))
    });
    assert_linear(20_480, &|tokens, o| {
        let shown: Vec<bool> = (0..tokens).map(|key| key < 32 || key >= tokens - 32).collect();
        train(&[tokens, 8], &[tokens, 8], &o.mask(&View::new(&shown, &[tokens])?))
    });
    assert_linear(1024, &|appends, _| {
        let (mut cache, token) = (KvCache::new(2, 1, 8, 8, DType::F32)?, ones(&[2, 1, 1, 8]));
        (0..appends).try_for_each(|_| cache.append(&token, &token, None))
    });
}
