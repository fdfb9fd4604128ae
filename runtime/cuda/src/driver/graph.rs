//! A recording of what was queued among the steps, which is then queued again as one.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys;
use rouse_backend::Result;

use super::{Context, lock};

pub struct Graph {
    context: Arc<Context>,
    raw: sys::CUgraphExec,
    pub nodes: usize,
}

// SAFETY: the driver's handles may be used from any thread, and a graph is launched only through `&mut`.
unsafe impl Send for Graph {}

impl Graph {
    /// Nothing that `queue` does is run. It may only launch, and not wait, copy or free.
    pub fn capture(context: &Arc<Context>, queue: impl FnOnce() -> Result<()>) -> Result<Self> {
        let (stream, mut recording, mut raw, mut nodes) = (context.steps.raw(), null_mut(), null_mut(), 0);
        // Other threads go on loading models.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let capturing = lock(&context.capture);
        // SAFETY: the stream is this context's.
        unsafe { call!(context, cuStreamBeginCapture_v2(stream, mode))? };
        let queued = queue();
        // SAFETY: this thread began the capture, and the recording is destroyed only after its last use.
        unsafe {
            call!(context, cuStreamEndCapture(stream, &mut recording))?;
            drop(capturing);
            let made = queued
                .and_then(|()| call!(context, cuGraphGetNodes(recording, null_mut(), &mut nodes)))
                .and_then(|()| call!(context, cuGraphInstantiateWithFlags(&mut raw, recording, 0)));
            call!(context, cuGraphDestroy(recording)).ok();
            made.map(|()| Self { context: context.clone(), raw, nodes })
        }
    }

    pub fn launch(&mut self) -> Result<()> {
        // SAFETY: both are this context's.
        unsafe { call!(self.context, cuGraphLaunch(self.raw, self.context.steps.raw())) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this is its only owner, and the driver lets a launch that is under way finish.
        unsafe { call!(self.context, cuGraphExecDestroy(self.raw)) }.ok();
    }
}
