//! What an executor does through its agent.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use sendoff_backend::{BackendKind, Settings};
use sendoff_job::{Contents, JobSpec, Work};
use sendoff_store::{error::Doing, sealed::Label};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;

use super::{
    RemoteJob,
    connection::Connection,
    wire::{Address, Request},
};
use crate::{Handle, JobId, Result, link::Link};

/// How much of a file one request carries.
const CHUNK_BYTES: usize = 4 << 20;

/// An executor, as the agent rebuilds it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Place {
    /// As the user gave it; a relative path starts at the login's home.
    pub folder: PathBuf,
    /// `None` for whatever the login node has.
    pub backend: Option<BackendKind>,
    pub settings: Settings,
}

/// A part of a file, or with no `offset` a folder.
#[derive(Serialize, Deserialize)]
pub(crate) struct Chunk {
    pub path: ByteBuf,
    pub mode: u32,
    pub offset: Option<u64>,
    pub bytes: ByteBuf,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Errand {
    BackendKind,
    Script(Option<u64>),
    Check,
    Collect {
        age: std::time::Duration,
        is_dry: bool,
    },
    Doctor(Option<std::time::Duration>),
    #[cfg(feature = "pool")]
    Hub(super::relay::HubErrand),
    Open(JobId),
    Find(String),
    /// About this many jobs, of those that are older than the given one's moment.
    Jobs(Option<JobId>, usize),
    Refresh(Vec<(JobId, Option<u64>)>),
    /// Checks the options before anything is uploaded, and gives the job that has the key.
    Prepare(Option<String>),
    Reserve,
    Upload(JobId, Vec<Chunk>),
    Publish {
        id: JobId,
        contents: Contents,
        key: Option<String>,
        input: Label,
        result: Label,
    },
}

pub(crate) struct Site {
    connection: Arc<Connection>,
    place: Place,
}

impl Site {
    pub fn new(
        login: &str,
        folder: &Path,
        backend: Option<BackendKind>,
        settings: &Settings,
    ) -> Self {
        let settings = Settings { login: None, ..settings.clone() };
        Self {
            connection: Connection::to(login),
            place: Place { folder: folder.to_owned(), backend, settings },
        }
    }

    pub fn ask<T: DeserializeOwned>(&self, errand: Errand) -> Result<T> {
        self.connection.ask(&self.place.folder, &Request::Errand(self.place.clone().into(), errand))
    }

    /// Like `ask`, for what must not happen twice.
    pub fn order<T: DeserializeOwned>(&self, errand: Errand) -> Result<T> {
        self.connection
            .order(&self.place.folder, Request::Errand(self.place.clone().into(), errand))
    }

    fn link(&self, spec: JobSpec) -> Link {
        let address = Address { folder: self.place.folder.clone(), id: spec.id };
        Link::There(Arc::new(RemoteJob { connection: self.connection.clone(), address, spec }))
    }

    pub fn open(&self, id: JobId) -> Result<Link> {
        self.ask(Errand::Open(id)).map(|spec| self.link(spec))
    }

    pub fn find(&self, text: &str) -> Result<Handle> {
        let (spec, index) = self.ask(Errand::Find(text.to_owned()))?;
        Ok(Handle::new(self.link(spec), index))
    }

    pub fn jobs(self) -> impl Iterator<Item = Result<Handle>> + Send {
        let mut next = Some((None, 32));
        let pages = std::iter::from_fn(move || {
            let (before, size) = next.take()?;
            let page = self.ask::<(Vec<Result<JobSpec, super::SentError>>, Option<JobId>)>(
                Errand::Jobs(before, size),
            );
            let Ok((specs, last)) = page else {
                return Some(page.err().into_iter().map(Err).collect());
            };
            next = last.map(|last| (Some(last), (size * 4).min(8192)));
            Some(
                specs
                    .into_iter()
                    .map(|spec| Ok(Handle::new(self.link(spec?), None)))
                    .collect::<Vec<_>>(),
            )
        });
        pages.flatten()
    }

    /// Writes the job's contents here, uploads them, and has the agent queue the job.
    pub fn submit(
        &self,
        work: Work,
        key: Option<String>,
        input: Label,
        result: Label,
    ) -> Result<Link> {
        if let Some(existing) = self.ask(Errand::Prepare(key.clone()))? {
            return Ok(self.link(existing));
        }
        let spool = tempfile::Builder::new()
            .prefix("sendoff-")
            .tempdir()
            .doing("write in", &std::env::temp_dir())?;
        let contents = work.write(spool.path(), spool.path(), &self.place.settings, &input)?;
        let (id, mut chunks) = (self.ask(Errand::Reserve)?, Vec::new());
        self.upload(id, spool.path(), Path::new(""), &mut chunks)?;
        self.ask::<()>(Errand::Upload(id, chunks))?;
        self.order(Errand::Publish { id, contents, key, input, result }).map(|spec| self.link(spec))
    }

    /// Adds the files under `inside` to `chunks`, and sends those whenever they are many.
    fn upload(
        &self,
        id: JobId,
        spool: &Path,
        inside: &Path,
        chunks: &mut Vec<Chunk>,
    ) -> Result<()> {
        let dir = spool.join(inside);
        for entry in fs::read_dir(&dir).doing("list", &dir)? {
            let name = inside.join(entry.doing("list", &dir)?.file_name());
            let (here, path) =
                (spool.join(&name), ByteBuf::from(name.as_os_str().as_encoded_bytes()));
            let found = fs::metadata(&here).doing("read", &here)?;
            let mode = found.permissions().mode();
            if found.is_dir() {
                chunks.push(Chunk { path, mode, offset: None, bytes: ByteBuf::new() });
                self.upload(id, spool, &name, chunks)?;
                continue;
            }
            let file = File::open(&here).doing("read", &here)?;
            for offset in (0..found.len().max(1)).step_by(CHUNK_BYTES) {
                let mut bytes = Vec::new();
                (&file).take(CHUNK_BYTES as u64).read_to_end(&mut bytes).doing("read", &here)?;
                chunks.push(Chunk {
                    path: path.clone(),
                    mode,
                    offset: Some(offset),
                    bytes: bytes.into(),
                });
                if chunks.len() >= 256
                    || chunks.iter().map(|chunk| chunk.bytes.len()).sum::<usize>() >= CHUNK_BYTES
                {
                    self.ask::<()>(Errand::Upload(id, std::mem::take(chunks)))?;
                }
            }
        }
        Ok(())
    }
}
