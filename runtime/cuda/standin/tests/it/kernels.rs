use crate::rig::{Rig, call};

const ILLEGAL_ADDRESS: i32 = 700;
const MISALIGNED_ADDRESS: i32 = 716;
const LAUNCH_FAILED: i32 = 719;

#[test]
fn a_flawed_kernel_faults_for_good_and_its_sound_twin_does_not() {
    for (kernel, flaw, code, message) in [
        (c"number", 193, ILLEGAL_ADDRESS, "kernel number, block (0, 0, 0), thread 63: write of 4 bytes at 0x"),
        (c"number", -1, ILLEGAL_ADDRESS, "thread 0: write"),
        (c"read_vector", 252, ILLEGAL_ADDRESS, "read of"),
        (c"read_vector", 2, MISALIGNED_ADDRESS, "is no multiple of 16"),
        (c"fill_shared", 1, ILLEGAL_ADDRESS, "byte 256 of `first`"),
        (c"reverse", 1, LAUNCH_FAILED, "race"),
        (c"reverse", 2, LAUNCH_FAILED, "shared `values`"),
        (c"reverse", 3, LAUNCH_FAILED, "race"),
        (c"swap_in_warp", 1, LAUNCH_FAILED, "race"),
        (c"stage", 1, LAUNCH_FAILED, "has not waited for its cp.async"),
        (c"stage", 2, LAUNCH_FAILED, "has not waited for its cp.async"),
        (c"stage", 3, LAUNCH_FAILED, "race"),
        (c"split_barrier", 32, LAUNCH_FAILED, "divergent barrier"),
        (c"split_barrier", 5, LAUNCH_FAILED, "divergent warp"),
        (c"split_shuffle", 5, LAUNCH_FAILED, "divergent warp"),
        (c"short_warp", 1, LAUNCH_FAILED, "needs all 32 lanes"),
    ] {
        let rig = Rig::new();
        // Several times, for several orders of the threads.
        for _ in 0..8 {
            assert_eq!((rig.launch(kernel, 1, 64, &[rig.data, 0]), rig.wait()), (0, 0), "{kernel:?}");
        }
        assert_eq!((rig.launch(kernel, 1, 64, &[rig.data, flaw as u64]), rig.wait()), (0, code), "{kernel:?} {flaw}");
        assert_eq!(call("cuStreamDestroy_v2", &[rig.stream]), code);
        rig.expect_violation(message);
    }
}

#[test]
fn kernels_compute_what_the_manual_says() {
    let exchanged = |i: u32| {
        let lane = i % 32;
        // Halfway between two BF16 values, the even one wins.
        let rounded = 0xc000_3f80 + lane / 2 + u32::from(lane % 4 == 3);
        [5, lane ^ 5, if lane < 3 { lane } else { lane - 3 }, 0x2222_2222, rounded][i as usize / 32]
    };
    type Want = fn(u32) -> u32;
    let cases: [(_, _, _, _, Want); 6] = [
        (c"number", 5, 50, 250, |i| i),
        (c"reverse", 1, 64, 64, |i| 63 - i),
        (c"swap_in_warp", 1, 64, 64, |i| i ^ 1),
        (c"stage", 1, 64, 64, |i| if i % 2 == 0 { u32::MAX } else { 0 }),
        (c"read_fresh", 3, 64, 192, |_| u32::MAX),
        (c"exchange", 1, 32, 160, exchanged),
    ];
    for (kernel, blocks, threads, count, want) in cases {
        let rig = Rig::new();
        assert_eq!(rig.launch(kernel, blocks, threads, &[rig.data, 0]), 0);
        assert_eq!(rig.download(rig.data, count), Vec::from_iter((0..count as u32).map(want)), "{kernel:?}");
    }
}

#[test]
fn a_launch_beyond_the_limits_is_refused() {
    let rig = Rig::new();
    for (blocks, threads, message) in [(0, 1, "grid"), (1, 0, "block"), (1, 1025, "block"), (1, 257, "launch bounds")] {
        assert_eq!(rig.launch(c"number", blocks, threads, &[rig.data, 0]), 1);
        rig.expect_violation(message);
    }
    assert_eq!((rig.launch(c"number", 1, 256, &[rig.data, 0]), rig.wait()), (0, 0));
}

#[test]
fn sabotage_is_no_violation() {
    let rig = Rig::new();
    rig.gpu.sabotage("shuffle");
    rig.gpu.sabotage("fault:number");
    rig.launch(c"split_shuffle", 1, 32, &[rig.data, 0]);
    assert_eq!(rig.download(rig.data, 2), [0, 1]);
    assert_eq!((rig.launch(c"number", 1, 1, &[rig.data, 0]), rig.wait()), (0, ILLEGAL_ADDRESS));
}
