//! The one error type: what went wrong, in which file and key, and what to do about it.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use rustix::io::Errno;

use crate::format::FormatError;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The store or the operating system refused; see [`Error::os_code`].
    Io,
    /// The stored bytes differ from the ones that were saved.
    Corrupt,
    /// A file, a rank or a part of a tensor is missing.
    Incomplete,
    /// The destination holds a checkpoint that this save may not replace.
    Exists,
    /// The input is well-formed, but this release cannot handle it or it exceeds a limit.
    Unsupported,
    /// The caller asked for something that cannot be done.
    Invalid,
    Interrupted,
}

#[derive(Debug)]
pub struct Error(Box<Details>);

#[derive(Debug)]
struct Details {
    kind: ErrorKind,
    path: PathBuf,
    key: Option<String>,
    problem: String,
    advice: &'static str,
    os_code: Option<i32>,
    /// What a store's failure means, whether or not it has an errno.
    meaning: Option<io::ErrorKind>,
    is_dangling_link: bool,
    is_in_doubt: bool,
}

impl Error {
    pub fn new(kind: ErrorKind, path: &Path, problem: impl fmt::Display) -> Self {
        let advice = match kind {
            ErrorKind::Corrupt => "Restore this file from a copy, or use an earlier checkpoint",
            ErrorKind::Incomplete => "Finish copying the checkpoint, or use an earlier one",
            _ => "",
        };
        let (path, problem) = (path.to_owned(), problem.to_string());
        Self(Box::new(Details {
            kind,
            path,
            key: None,
            problem,
            advice,
            os_code: None,
            meaning: None,
            is_dangling_link: false,
            is_in_doubt: false,
        }))
    }

    pub fn corrupt(path: &Path, problem: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Corrupt, path, problem)
    }

    pub fn incomplete(path: &Path, problem: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Incomplete, path, problem)
    }

    pub fn invalid(path: &Path, problem: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, path, problem)
    }

    pub fn interrupted() -> Self {
        Self::new(ErrorKind::Interrupted, Path::new(""), "interrupted")
    }

    /// Wraps an I/O error. `action` completes the message "cannot ...".
    pub fn io(action: &str, path: &Path, cause: &io::Error) -> Self {
        use io::ErrorKind::*;
        let mut error = Self::new(ErrorKind::Io, path, format_args!("cannot {action}: {cause}"));
        error.0.os_code = cause.raw_os_error();
        error.0.meaning = Some(cause.kind());
        error.advise(match cause.kind() {
            StorageFull | QuotaExceeded | FileTooLarge => "Free some space, or save elsewhere",
            PermissionDenied | ReadOnlyFilesystem => "Check the permissions and the mount",
            NotFound | NotADirectory | IsADirectory => "Check the path",
            OutOfMemory => "Give the process more memory",
            _ => "Check the file system, and try again",
        })
    }

    /// Like [`Self::io`], with advice for a mount that cannot rename.
    pub(crate) fn rename(path: &Path, cause: &io::Error) -> Self {
        let mut error = Self::io("rename it", path, cause);
        if !is_unsupported(cause) && cause.kind() != io::ErrorKind::CrossesDevices {
            return error;
        }
        error.0.meaning = Some(io::ErrorKind::Unsupported);
        error.advise("This file system cannot replace a file atomically: use the bucket's URL")
    }

    /// Like [`Self::io`], with advice for a mount that can only append.
    pub(crate) fn write(path: &Path, cause: &io::Error) -> Self {
        let error = Self::io("write it", path, cause);
        match is_unsupported(cause) || cause.kind() == io::ErrorKind::NotSeekable {
            true => error.advise(
                "This file system takes no writes at an offset, which a save needs: save to one that does, and copy",
            ),
            false => error,
        }
    }

    /// Like [`Self::io`], for a hard link. Some file systems without links report "not permitted",
    /// so that counts as unsupported.
    pub(crate) fn link(path: &Path, cause: &io::Error) -> Self {
        let mut error = Self::io("give it its name", path, cause);
        if is_unsupported(cause) || cause.kind() == io::ErrorKind::PermissionDenied {
            error.0.meaning = Some(io::ErrorKind::Unsupported);
        }
        error
    }

    /// Reports that `link`, which is `path` or a folder above it, is a dangling symbolic link.
    pub(crate) fn dangling_link(path: &Path, link: &Path, target: &Path) -> Self {
        let subject = if link == path { "it".to_owned() } else { link.display().to_string() };
        let mut error = Self::io("open it", path, &Errno::NOENT.into());
        error.0.problem = format!("{subject} is a dangling link to {}", target.display());
        error.0.is_dangling_link = true;
        error.advise("Restore or mount what the link points to, or remove the link")
    }

    /// Turns a "not found" error into an incomplete checkpoint. If the cause is a dangling link,
    /// its message is kept.
    pub(crate) fn missing(cause: Self, problem: &str, advice: &'static str) -> Self {
        let mut error = cause;
        error.0.kind = ErrorKind::Incomplete;
        if !error.is_dangling_link() {
            (error.0.problem, error.0.advice) = (problem.to_owned(), advice);
        }
        error
    }

    pub(crate) fn ends_early(path: &Path, size: u64, needed: u64) -> Self {
        Self::incomplete(path, format_args!("it ends at byte {size}, and needs {needed}"))
    }

    /// Reports that a conditional put failed, because the object changed after its caller read it.
    pub(crate) fn changed(path: &Path) -> Self {
        let cause = io::Error::new(io::ErrorKind::AlreadyExists, "another writer has changed it");
        Self::io("replace it", path, &cause)
    }

    /// Records that the failed change may still have taken effect.
    #[must_use]
    pub(crate) fn in_doubt(mut self) -> Self {
        self.0.is_in_doubt = true;
        self
    }

    pub fn format(path: &Path, cause: FormatError) -> Self {
        match cause {
            FormatError::Malformed(problem) => Self::corrupt(path, problem),
            FormatError::Unsupported(problem) => Self::new(ErrorKind::Unsupported, path, problem),
        }
    }

    #[must_use]
    pub fn for_key(mut self, key: &str) -> Self {
        self.0.key = Some(key.to_owned());
        self
    }

    /// Replaces the error's path, unless the error is about a dangling link.
    #[must_use]
    pub(crate) fn blaming(mut self, path: &Path) -> Self {
        if !self.is_dangling_link() {
            path.clone_into(&mut self.0.path);
        }
        self
    }

    /// Replaces the sentence that says what to do.
    #[must_use]
    pub fn advise(mut self, advice: &'static str) -> Self {
        self.0.advice = advice;
        self
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    pub fn key(&self) -> Option<&str> {
        self.0.key.as_deref()
    }

    /// What is wrong, with no path, key or advice.
    pub fn problem(&self) -> &str {
        &self.0.problem
    }

    pub fn os_code(&self) -> Option<i32> {
        self.0.os_code
    }

    pub fn is_not_found(&self) -> bool {
        self.0.meaning == Some(io::ErrorKind::NotFound)
    }

    /// Whether the cause is a dangling link, which also counts as [`Self::is_not_found`].
    pub fn is_dangling_link(&self) -> bool {
        self.0.is_dangling_link
    }

    /// Whether an object was found where a folder was needed.
    pub fn is_not_a_folder(&self) -> bool {
        self.0.meaning == Some(io::ErrorKind::NotADirectory)
    }

    /// Whether something with no bytes to read, such as a socket, was found in an object's place.
    pub fn is_not_an_object(&self) -> bool {
        self.0.meaning == Some(io::ErrorKind::InvalidInput) && self.0.os_code.is_none()
    }

    /// Whether the store could not be asked, so that nothing is known of what it holds.
    pub fn is_inconclusive(&self) -> bool {
        let is_an_answer = self.is_not_found() || self.is_not_a_folder() || self.is_not_an_object();
        matches!(self.kind(), ErrorKind::Io | ErrorKind::Interrupted) && !is_an_answer
    }

    /// Whether a name was taken, or its object had changed.
    pub fn is_conflict(&self) -> bool {
        self.0.meaning == Some(io::ErrorKind::AlreadyExists)
    }

    pub fn is_forbidden(&self) -> bool {
        use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
        matches!(self.0.meaning, Some(PermissionDenied | ReadOnlyFilesystem))
    }

    /// Whether the store lacks the operation altogether.
    pub fn is_unsupported(&self) -> bool {
        self.0.meaning == Some(io::ErrorKind::Unsupported)
    }

    /// Whether the change that failed may have taken effect.
    pub fn is_in_doubt(&self) -> bool {
        self.0.is_in_doubt
    }

    /// The message without the path.
    pub fn description(&self) -> String {
        let Details { key, problem, advice, .. } = &*self.0;
        let key = key.as_ref().map(|key| format!("key {key:?}: ")).unwrap_or_default();
        let stop = if advice.is_empty() { "" } else { ". " };
        format!("{key}{problem}{stop}{advice}")
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.path().as_os_str().is_empty() {
            write!(f, "{}: ", self.path().display())?;
        }
        f.write_str(&self.description())
    }
}

impl std::error::Error for Error {}

/// Whether an error says that the file system lacks a feature, not that the operation failed.
pub(crate) fn is_unsupported(error: &io::Error) -> bool {
    // The kernel's own ENOTSUPP has no name outside it, yet Cray's DVS and NFS let it out.
    let internal = Errno::from_raw_os_error(524);
    let lacking = [Errno::INVAL, Errno::NOTSUP, Errno::OPNOTSUPP, Errno::NOSYS, internal];
    Errno::from_io_error(error).is_some_and(|code| lacking.contains(&code))
}

/// Names the action and the path of a failed system call.
pub(crate) trait IoContext<T> {
    fn during(self, action: &str, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn during(self, action: &str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::io(action, path, &cause))
    }
}
