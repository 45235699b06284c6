//! A failure of the store says nothing of a step.

use rustix::io::Errno;

use super::*;
use crate::store::files::simulated::Fault;

#[test]
fn no_io_error_leads_to_an_older_step() {
    let runs = [
        ("step-000001", "step-000002", ""),
        ("step-1", "step-2", ""),
        ("step-1", "step-2", "/part"),
    ];
    for (older, newer, inner) in runs {
        let start = Simulated::new(Disk::default());
        put(&start, "/in/model.safetensors", &model(&[vec![3, 2], vec![7]], 1));
        let options = Options { mesh: Some(vec![2]), ..Options::default() };
        for step in [older, newer] {
            run(&start, "/in", &format!("/run/{step}{inner}"), &options, 1 << 16).unwrap();
        }
        let newest = Some(format!("/run/{newer}"));
        let find = |system: &Simulated| {
            crate::ops::latest(&context(), &system.at("/run"), &Alone, &|_, _| {})
        };
        let sound = Simulated::new(start.disk());
        assert_eq!(find(&sound).unwrap().path, newest);
        for failing in 0..sound.ops().len() {
            let system = Simulated::new(start.disk())
                .with_faults(move |n, _, _| (n == failing).then_some(Fault::Fail(Errno::IO)));
            match find(&system) {
                Ok(found) => assert_eq!(found.path, newest, "at {failing}"),
                Err(error) => {
                    assert_eq!(error.os_code(), Some(Errno::IO.raw_os_error()), "{error}")
                }
            }
        }
    }
}
