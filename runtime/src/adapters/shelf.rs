//! A placement's adapters in host memory. Each stays for as long as a request or the device has it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use rouse_api::rpc::Revision;
use rouse_backend::Backend;
use rouse_checkpoint::Config;
use tokio::sync::OnceCell;
use tonic::Status;

use super::load::Loaded;
use crate::stay::Host;

#[derive(Clone)]
pub struct Adapter {
    pub id: Arc<str>,
    cell: Arc<OnceCell<Loaded>>,
}

impl Adapter {
    pub(super) fn loaded(&self) -> &Loaded {
        self.cell.get().expect("only one that has been loaded is handed out")
    }
}

pub struct Shelf {
    base: (Revision, Config),
    cells: Mutex<BTreeMap<String, Weak<OnceCell<Loaded>>>>,
}

impl Shelf {
    pub fn new(revision: Revision, config: Config) -> Self {
        Self { base: (revision, config), cells: Mutex::default() }
    }

    fn cells(&self) -> MutexGuard<'_, BTreeMap<String, Weak<OnceCell<Loaded>>>> {
        let mut cells = self.cells.lock().unwrap_or_else(PoisonError::into_inner);
        cells.retain(|_, cell| cell.strong_count() > 0);
        cells
    }

    pub fn ids(&self) -> Vec<String> {
        let is_loaded = |cell: &Weak<OnceCell<Loaded>>| cell.upgrade().is_some_and(|cell| cell.initialized());
        self.cells().iter().filter(|(_, cell)| is_loaded(cell)).map(|(id, _)| id.clone()).collect()
    }

    /// Of those who ask at once, one loads it.
    pub async fn get<B: Backend>(&self, host: &Host<B>, placement: u64, id: &str) -> Result<Adapter, Status> {
        let cell = {
            let mut cells = self.cells();
            let cell = cells.get(id).and_then(Weak::upgrade).unwrap_or_default();
            cells.insert(id.to_owned(), Arc::downgrade(&cell));
            cell
        };
        let load = async || {
            let unknown = || Status::unavailable("the pool has not told the worker of the adapter");
            let order = host.board.adapter(placement, id).ok_or_else(unknown)?;
            let access = order.access.clone().unwrap_or_default();
            Loaded::bring::<B>(order, &self.base, &host.cache).await.map_err(|error| {
                host.board.report(placement, |it| *it.adapter_failures.entry(id.to_owned()).or_default() += 1);
                Status::failed_precondition(access.redact(error.to_string()))
            })
        };
        cell.get_or_try_init(load).await?;
        Ok(Adapter { id: id.into(), cell })
    }
}
