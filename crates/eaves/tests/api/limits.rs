//! Broadcast shapes of absurd size: refused at once beyond the limits, and never counted through.

use eaves::{DType, ErrorKind, Gradients, KvCache, Options, Saved, View, ViewMut};

fn ones(shape: &[usize]) -> View<'static> {
    View::strided(&[1_f32], 0, shape, &vec![0; shape.len()]).unwrap()
}

#[track_caller]
fn assert_beyond<T>(outcome: eaves::Result<T>, limit: usize) {
    let error = outcome.err().expect("an error");
    assert!(error.kind() == ErrorKind::Value && error.to_string().contains(&limit.to_string()), "{error}");
}

#[test]
fn each_limit_admits_itself_and_is_named_beyond() {
    let shape_of =
        |q: &[usize], k: &[usize]| eaves::output_shape(&ones(q), &ones(k), &ones(k), &Options::new());
    type Shapes = fn(usize) -> [Vec<usize>; 2];
    let limits: [(usize, Shapes); 5] = [
        (1 << 20, |width| [vec![1, width], vec![1, width]]),
        (1 << 32, |queries| [vec![queries, 1], vec![1, 1]]),
        (1 << 32, |keys| [vec![1, 1], vec![keys, 1]]),
        (1 << 32, |heads| [vec![heads, 1, 1], vec![1, 1]]),
        (1 << 40, |items| [vec![1, 1], vec![items, 1, 1, 1]]),
    ];
    for (limit, shapes) in limits {
        let ([q, k], [past_q, past_k]) = (shapes(limit), shapes(limit + 1));
        shape_of(&q, &k).unwrap();
        assert_beyond(shape_of(&past_q, &past_k), limit);
    }
    shape_of(&[1; 64], &[1, 1]).unwrap();
    assert_beyond(View::new(&[0_f32], &[1; 65]), 64);

    let (page, table) = (ones(&[1, 1, 1 << 20, 1]), View::strided(&[0], 0, &[1, 1 << 50], &[0, 0]).unwrap());
    let paged = Options::new().page_table(&table).kv_lens(&[1]);
    assert_beyond(eaves::output_shape(&ones(&[1, 1, 1, 1]), &page, &page, &paged), 1 << 32);

    assert_beyond(KvCache::new(usize::MAX, 1, 1, 1, DType::F32), 1 << 24);
    assert_beyond(KvCache::new(1, usize::MAX, 1, 1, DType::F32), 1 << 20);
    let tokens = ones(&[1, 1, 1 << 62, 1]);
    assert_beyond(KvCache::new(1, 1, 1, 1, DType::F32).unwrap().append(&tokens, &tokens, None), 1 << 32);
}

#[test]
fn what_no_machine_could_hold_is_refused_before_any_of_it_is_made() {
    // Four petabytes, which is more than a process can address.
    let (mut cache, tokens) =
        (KvCache::new(1, 1024, 128, 128, DType::F32).unwrap(), ones(&[1, 1024, 1 << 32, 128]));
    assert_eq!(cache.append(&tokens, &tokens, None).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!((cache.lengths(), cache.bytes()), (&[0][..], 0));
}

/// Each of these would run for hours if it visited every item, page or key.
#[test]
fn a_huge_call_with_next_to_nothing_to_do_ends() {
    let (q, k, o) = (ones(&[1 << 40, 1, 0, 1]), ones(&[1, 1]), Options::new());
    assert_eq!(eaves::explain(&q, &k, &k, DType::F32, &o).unwrap().tasks, 0);
    let (stats, mut d_k) = (ones(&[1 << 40, 1, 0, 2]), [f32::NAN]);
    let wanted = Gradients::new().k(ViewMut::new(&mut d_k, &[1, 1]).unwrap());
    eaves::backward(&Saved::new(&q, &k, &k, &q, &stats, &q), wanted, &o).unwrap();
    assert_eq!(d_k, [0.0]);

    let (page, table) = (ones(&[1, 1, 1, 1]), View::strided(&[0], 0, &[1 << 40, 1 << 20], &[0, 0]).unwrap());
    eaves::output_shape(&q, &page, &page, &o.clone().page_table(&table).kv_lens(&[1 << 20])).unwrap();

    let (keys, mut out) = (ones(&[1 << 32, 1]), [0_f32; 1000]);
    let rows: [bool; 1000] = std::array::from_fn(|row| row % 3 == 0);
    let mask = View::new(&rows, &[1000, 1]).unwrap();
    let options = o.mask(&mask).window(Some(3), Some(0));
    eaves::attention(&ones(&[1000, 1]), &keys, &keys, ViewMut::new(&mut out, &[1000, 1]).unwrap(), &options)
        .unwrap();
    assert_eq!(out, rows.map(f32::from));
}
