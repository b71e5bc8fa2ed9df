//! State that belongs to one process. A forked child has a copy of its parent's memory but none of
//! its threads, so it must neither use what it inherited nor drop it: a mutex may be locked for
//! good, and a destructor would release the parent's locks.

use once_cell::race::OnceBox;

/// Remembers the process in which it was made. Asking costs one atomic load.
#[derive(Clone, Default)]
pub(crate) struct Origin(forkguard::Guard);

impl Origin {
    /// Whether this process is a fork of that one.
    pub fn is_inherited(&self) -> bool {
        self.0.clone().detected_fork()
    }
}

/// A value of which each process makes its own, on first use. Reading it takes no lock.
pub(crate) struct PerProcess<T>(OnceBox<Generation<T>>);

struct Generation<T> {
    origin: Origin,
    /// Present until the drop.
    value: Option<T>,
    child: PerProcess<T>,
}

impl<T> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> PerProcess<T> {
    pub const fn new() -> Self {
        Self(OnceBox::new())
    }

    /// This process's value. Threads that race may each `make` one, and all but one are dropped.
    pub fn get_or_init(&self, make: impl Fn() -> T) -> &T {
        let generation = self.0.get_or_init(|| {
            let origin = Origin::default();
            Box::new(Generation { origin, value: Some(make()), child: Self::default() })
        });
        match &generation.value {
            Some(value) if !generation.origin.is_inherited() => value,
            _ => generation.child.get_or_init(make),
        }
    }
}

impl<T> Drop for Generation<T> {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            std::mem::forget(self.value.take());
        }
    }
}
