//! Loads a checkpoint onto the device. Tensors are read in pieces, several at once, and each piece
//! is packed as it arrives, so memory stays near the model's size.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use futures::{StreamExt, TryStreamExt, stream};
use rouse_api::rpc::{Allowance, Revision};
use rouse_backend::{BLOCK_TOKENS, Backend, DeviceError};
use rouse_checkpoint::{
    Checkpoint, Layout, MemoryPlan, Settings, Tensor, TensorIndex, Vocabulary, Weight, progress_bar,
};
use rouse_grammar::Compiler;
use tokio::task::{JoinError, spawn_blocking};

use crate::decoder::{Decoder, Weights};
use crate::replica::Replica;
use crate::scheduler::Scheduler;

/// Together these bound the memory that a load needs beyond the model's own.
const PIECE_BYTES: u64 = 4 << 20;
const PARALLEL_PIECES: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Checkpoint(#[from] rouse_checkpoint::Error),
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error("XGrammar cannot use the model's vocabulary: {0}")]
    Grammar(#[from] rouse_grammar::Error),
    #[error("loading broke off: {0}")]
    Task(#[from] JoinError),
}

pub struct Loaded<B: Backend> {
    pub replica: Replica<B>,
    pub compiler: Compiler,
    pub vocab_size: usize,
}

pub async fn load<B: Backend>(
    backend: &Arc<B>,
    model: &str,
    revision: Revision,
    allowance: Allowance,
) -> Result<Loaded<B>, LoadError> {
    let checkpoint = Checkpoint::open(revision).await?;
    let config = checkpoint.config().await?;
    let (layout, vocab_size) = (Layout::of(&config), config.vocab_size);
    let (weights, (compiler, end_tokens)) =
        tokio::try_join!(load_weights(backend, model, &checkpoint, &layout), load_vocabulary(&checkpoint, vocab_size))?;
    let (blocks, max_batch) = (allowance.kv_tokens as usize / BLOCK_TOKENS, allowance.max_batch as usize);
    let replica = Replica {
        plan: MemoryPlan::new(&config, Some(allowance.max_context), allowance.max_batch),
        decoder: Decoder::new(&**backend, config, layout, weights, blocks, max_batch)?,
        scheduler: Scheduler::new(blocks, max_batch),
        end_tokens,
        nothing_allowed: vec![0; vocab_size.div_ceil(32)],
    };
    Ok(Loaded { replica, compiler, vocab_size })
}

async fn load_vocabulary(checkpoint: &Checkpoint, size: usize) -> Result<(Compiler, Vec<u32>), LoadError> {
    let (tokenizer, settings) = tokio::try_join!(checkpoint.tokenizer(), Settings::read(checkpoint))?;
    spawn_blocking(move || {
        let vocabulary = Vocabulary::parse(&tokenizer, size)?;
        let end_tokens = settings.end_tokens(&vocabulary);
        Ok((Compiler::new(vocabulary.tokens(), &end_tokens)?, end_tokens))
    })
    .await?
}

/// Some rows of a tensor, and where they go.
struct Piece {
    tensor: Tensor,
    rows: Range<usize>,
    /// An index into the list of weights, and a row of that weight.
    weight: usize,
    first_row: usize,
}

fn pieces(index: &TensorIndex, weights: &[Weight]) -> Result<Vec<Piece>, LoadError> {
    let mut pieces = Vec::new();
    for (weight, Weight { parts, columns }) in weights.iter().enumerate() {
        let mut part_start = 0;
        for (name, rows) in parts {
            let tensor = index.tensor(name, *rows, *columns)?;
            let piece_rows = (PIECE_BYTES / tensor.row_bytes()).max(1) as usize;
            pieces.extend((0..*rows).step_by(piece_rows).map(|start| Piece {
                tensor: tensor.clone(),
                rows: start..(start + piece_rows).min(*rows),
                weight,
                first_row: part_start + start,
            }));
            part_start += rows;
        }
    }
    Ok(pieces)
}

async fn load_weights<B: Backend>(
    backend: &Arc<B>,
    model: &str,
    checkpoint: &Checkpoint,
    layout: &Layout,
) -> Result<Weights<B>, LoadError> {
    let index = TensorIndex::read(checkpoint).await?;
    let (matrix_pieces, vector_pieces) = (pieces(&index, &layout.matrices)?, pieces(&index, &layout.vectors)?);
    let bytes = matrix_pieces.iter().map(|piece| piece.rows.len() as u64 * piece.tensor.row_bytes()).sum();
    let bar = &progress_bar(format!("loading {model}"), bytes);
    let read = |piece: Piece| async move {
        Ok::<_, LoadError>((piece.tensor.read(checkpoint, piece.rows.clone()).await?, piece))
    };

    let mut vectors = vec![Vec::new(); layout.vectors.len()];
    let mut reads = stream::iter(vector_pieces).map(read).buffered(PARALLEL_PIECES);
    while let Some((stored, piece)) = reads.try_next().await? {
        vectors[piece.weight].extend(piece.tensor.to_f32(&stored));
    }

    let allocate = |weight: &Weight| backend.matrix(weight.rows(), weight.columns).map(Mutex::new);
    let matrices = Arc::new(layout.matrices.iter().map(allocate).collect::<Result<Vec<_>, _>>()?);
    let shared = &matrices;
    let upload = |piece: Piece| async move {
        let (stored, piece) = read(piece).await?;
        bar.inc(stored.len() as u64);
        let (backend, matrices) = (Arc::clone(backend), Arc::clone(shared));
        let write = move || {
            let values = piece.tensor.to_bf16(&stored);
            let mut matrix = matrices[piece.weight].lock().unwrap_or_else(PoisonError::into_inner);
            backend.write_rows(&mut matrix, piece.first_row, &values)
        };
        Ok::<_, LoadError>(spawn_blocking(write).await??)
    };
    stream::iter(matrix_pieces).map(upload).buffer_unordered(PARALLEL_PIECES).try_collect::<()>().await?;

    let matrices = Arc::into_inner(matrices).expect("every upload has ended");
    Ok(Weights {
        matrices: matrices
            .into_iter()
            .map(|matrix| matrix.into_inner().unwrap_or_else(PoisonError::into_inner))
            .collect(),
        vectors: vectors.iter().map(|values| backend.vector(values)).collect::<Result<_, _>>()?,
    })
}
