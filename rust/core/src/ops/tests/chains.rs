//! Converts with slabs of a few elements, to cover every way that a band can overlap a chunk.

use proptest::prelude::*;

use super::*;

/// For each dimension of a mesh, its size and a choice of placement for each tensor.
type Link = Vec<(u32, [usize; 3])>;

fn options(link: &Link, shapes: &[Vec<u64>]) -> Options {
    let rule = |(n, shape): (usize, &Vec<u64>)| {
        let dims = link.iter().map(|(_, choices)| match choices[n] % (shape.len() + 1) {
            0 => "r".to_owned(),
            dim => (dim - 1).to_string(),
        });
        (format!("t{n}"), dims.collect::<Vec<_>>().join(","))
    };
    Options {
        mesh: Some(link.iter().map(|&(size, _)| size).collect()),
        place: shapes.iter().enumerate().map(rule).collect(),
        ..Options::default()
    }
}

proptest! {
    #![proptest_config(crate::seeded(100))]

    #[test]
    fn any_chain_gives_back_the_same_bytes(
        shapes in prop::collection::vec(prop::collection::vec(0..7u64, 0..4), 1..4),
        links in prop::collection::vec(prop::collection::vec((1..4u32, [0..12usize, 0..12, 0..12]), 1..3), 1..4),
        slab in prop_oneof![2..100u64, 1000..5000u64],
    ) {
        let (system, original) = (Simulated::new(Disk::default()), model(&shapes, 1));
        put(&system, "/0.safetensors", &original);
        let mut last = "/0.safetensors".to_owned();
        for (number, link) in links.iter().enumerate() {
            let next = format!("/{number}");
            run(&system, &last, &next, &options(link, &shapes), slab).unwrap();
            last = next;
        }
        run(&system, &last, "/last.pt", &Options::default(), slab).unwrap();
        run(&system, "/last.pt", "/last.safetensors", &Options::default(), slab).unwrap();
        prop_assert_eq!(get(&system, "/last.safetensors"), Some(original));
    }
}

/// A band stops within a block, whose checksum a later band must finish.
#[test]
fn damage_is_found_wherever_a_thin_band_stops() {
    let (system, shapes) = (Simulated::new(Disk::default()), [vec![40, 12]]);
    put(&system, "/0.safetensors", &model(&shapes, 1));
    run(&system, "/0.safetensors", "/columns", &options(&vec![(3, [2, 0, 0])], &shapes), 1 << 16)
        .unwrap();
    let name = system
        .at("/columns")
        .list()
        .unwrap()
        .into_iter()
        .find(|it| it.starts_with("__1_"))
        .unwrap();
    let (path, mut refused) = (format!("/columns/{name}"), 0);
    let good = get(&system, &path).unwrap();
    for at in (0..good.len()).step_by(3) {
        let mut bytes = good.clone();
        bytes[at] ^= 1;
        put(&system, &path, &bytes);
        match run(&system, "/columns", &format!("/{at}.out.safetensors"), &Options::default(), 100)
        {
            Ok(()) => {
                assert_eq!(get(&system, &format!("/{at}.out.safetensors")), Some(model(&shapes, 1)))
            }
            Err(_) => refused += 1,
        }
        let copied = copy(&context(), &system.at("/columns"), &system.at("/copy"), &|_, _| {});
        assert!(copied.is_err() && system.at("/copy").list().is_err(), "byte {at}");
    }
    assert!(refused >= 40 * 4 * 2 / 3, "{refused}");
}
