use std::thread;

use crate::rig::{DATA_BYTES, Rig, SAMPLES, address, address_mut, call, compile, create, ok};

const GLOBAL: u64 = 0;
const THREAD_LOCAL: u64 = 1;

#[test]
fn work_runs_only_as_far_as_a_wait_reaches() {
    let rig = Rig::new();
    let mut pinned = [1_u32; 2];
    let (host, event) = (address_mut(&mut pinned[..]), create("cuEventCreate", &[2]));
    ok("cuMemHostRegister_v2", &[host, 8, 0]);
    ok("cuMemcpyHtoDAsync_v2", &[rig.data, host, 4, rig.stream]);
    ok("cuMemcpyDtoHAsync_v2", &[host + 4, rig.data, 4, rig.stream]);
    ok("cuEventRecord", &[event, rig.stream]);
    rig.launch(c"number", 1, 1, &[rig.data, 0]);
    pinned[0] = 2;
    assert_eq!(pinned[1], 1);
    ok("cuEventSynchronize", &[event]);
    assert_eq!((pinned[1], rig.gpu.launches_of("number"), rig.gpu.counters().idle_waits), (2, 0, 0));
    rig.wait();
    assert_eq!((rig.gpu.launches_of("number"), rig.gpu.counters().idle_waits), (1, 1));
    ok("cuMemHostUnregister", &[host]);
}

#[test]
fn what_queued_work_uses_cannot_be_taken_away() {
    for name in ["cuMemUnmap", "cuModuleUnload", "cuMemHostUnregister"] {
        let rig = Rig::new();
        let pinned = [0_u8; 16];
        ok("cuMemHostRegister_v2", &[address(&pinned), 16, 0]);
        rig.upload(rig.data, &pinned);
        rig.launch(c"number", 1, 1, &[rig.data, 0]);
        let subject = match name {
            "cuMemUnmap" => rig.data,
            "cuModuleUnload" => rig.module,
            _ => address(&pinned),
        };
        assert_ne!(call(name, &[subject, DATA_BYTES]), 0);
        rig.expect_violation("queued work");
    }
}

#[test]
fn unmapping_what_a_queued_kernel_reaches_by_an_offset_faults() {
    let rig = Rig::new();
    rig.map(rig.data + DATA_BYTES, 256);
    rig.launch(c"number", 1, 1, &[rig.data, DATA_BYTES / 4]);
    assert_eq!(call("cuMemUnmap", &[rig.data + DATA_BYTES, 256]), 700);
    rig.expect_violation("outside accessible device memory");
}

#[test]
fn memory_is_limited_lazy_and_fresh_with_nans() {
    let rig = Rig::new();
    let start = create("cuMemAddressReserve", &[100 << 30, 0, 0, 0]) + 256;
    for _ in 0..2 {
        rig.map(start, 7 << 30);
        for place in [start, start + (1 << 30), start + (7 << 30) - 4] {
            assert_eq!(rig.download(place, 1), [u32::MAX]);
            rig.upload(place, &[0_u32]);
        }
        assert_eq!(call("cuMemCreate", &[address_mut(&mut 0_u64), 1 << 30, address(&rig.properties()), 0]), 2);
        rig.wait();
        ok("cuMemUnmap", &[start, 7 << 30]);
    }
    let counters = rig.gpu.counters();
    assert_eq!((counters.device_bytes, counters.peak_device_bytes), (DATA_BYTES, DATA_BYTES + (7 << 30)));
    rig.gpu.take_memory(8 << 30);
    assert_eq!(call("cuMemCreate", &[address_mut(&mut 0_u64), 256, address(&rig.properties()), 0]), 2);
}

#[test]
fn the_rules_of_virtual_memory_hold() {
    let rig = Rig::new();
    let handle = create("cuMemCreate", &[256, address(&rig.properties()), 0]);
    for (name, arguments, message) in [
        ("cuMemMap", &[rig.data + 1025, 256, 0, handle, 0][..], "granularity"),
        ("cuMemMap", &[rig.data + 256, 256, 0, handle, 0], "mapped already"),
        ("cuMemMap", &[rig.data + 2048, 256, 0, handle, 0], "inside one reservation"),
        ("cuMemUnmap", &[rig.data, 256], "whole mappings"),
        ("cuMemAddressFree", &[rig.data, 2048], "still has mappings"),
        ("cuMemcpyDtoDAsync_v2", &[rig.data + 1020, rig.data, 8, rig.stream], "outside accessible"),
    ] {
        assert_eq!(call(name, arguments), 1, "{name}");
        rig.expect_violation(message);
    }
    ok("cuMemMap", &[rig.data + 1024, 256, 0, handle, 0]);
    assert_eq!((rig.launch(c"number", 1, 1, &[rig.data, 256]), rig.wait()), (0, 700), "no access was granted");
    rig.expect_violation("outside accessible");
}

#[test]
fn a_thread_needs_a_context() {
    let rig = Rig::new();
    assert_eq!(thread::scope(|scope| scope.spawn(|| rig.wait()).join().unwrap()), 201);
    rig.expect_violation("no current context");
}

#[test]
fn a_graph_runs_at_each_launch_with_the_arguments_it_captured() {
    let rig = Rig::new();
    let mut graph = 0;
    ok("cuStreamBeginCapture_v2", &[rig.stream, THREAD_LOCAL]);
    rig.launch(c"number", 1, 2, &[rig.data, 1]);
    ok("cuStreamEndCapture", &[rig.stream, address_mut(&mut graph)]);
    let executable = create("cuGraphInstantiateWithFlags", &[graph, 0]);
    ok("cuGraphDestroy", &[graph]);
    assert_eq!(rig.download(rig.data, 3), [u32::MAX; 3]);
    ok("cuGraphLaunch", &[executable, rig.stream]);
    assert_eq!(rig.download(rig.data, 3), [u32::MAX, 0, 1]);
    ok("cuMemUnmap", &[rig.data, DATA_BYTES]);
    assert_eq!((call("cuGraphLaunch", &[executable, rig.stream]), rig.wait()), (0, 700));
    rig.expect_violation("outside accessible");
}

#[test]
fn a_wait_invalidates_the_captures_that_forbid_it() {
    for (mode, is_same_thread, is_same_stream, is_forbidden) in [
        (THREAD_LOCAL, true, true, true),
        (THREAD_LOCAL, false, true, true),
        (THREAD_LOCAL, true, false, true),
        (THREAD_LOCAL, false, false, false),
        (GLOBAL, false, false, true),
    ] {
        let rig = Rig::new();
        let stream = if is_same_stream { rig.stream } else { create("cuStreamCreate", &[1]) };
        let wait = || {
            ok("cuCtxSetCurrent", &[rig.context]);
            call("cuStreamSynchronize", &[stream])
        };
        ok("cuStreamBeginCapture_v2", &[rig.stream, mode]);
        let waited = if is_same_thread { wait() } else { thread::scope(|scope| scope.spawn(wait).join().unwrap()) };
        let ended = call("cuStreamEndCapture", &[rig.stream, address_mut(&mut 0_u64)]);
        assert_eq!((waited, ended, rig.gpu.violations().len()), if is_forbidden { (900, 901, 1) } else { (0, 0, 0) });
    }
}

#[test]
fn a_module_is_the_compiled_file_for_the_devices_architecture() {
    let rig = Rig::new();
    assert_eq!(compile(&format!("{SAMPLES} "), 90), Err(6));
    assert_eq!(compile(SAMPLES, 91), Err(5));
    assert_eq!(call("cuModuleLoadData", &[address_mut(&mut 0_u64), address(&compile(SAMPLES, 80).unwrap()[..])]), 209);
    assert_eq!(call("cuModuleGetFunction", &[address_mut(&mut 0_u64), rig.module, address(c"embed")]), 500);
}

#[test]
#[should_panic(expected = "rules were broken")]
fn an_unread_violation_fails_the_test() {
    let rig = Rig::new();
    call("cuEventDestroy_v2", &[rig.stream]);
}
