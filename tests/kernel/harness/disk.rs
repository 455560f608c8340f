//! A file system small enough to fill.

use std::fs::{self, File};
use std::io::{self, ErrorKind};

use super::run::run;

pub struct SmallDisk {
    folder: String,
    ballast: String,
}

impl SmallDisk {
    pub fn mount(folder: &str) -> Self {
        fs::create_dir_all(folder).unwrap();
        run(&format!("mount -t tmpfs -o size=4m,mode=700 tmpfs {folder}"));
        Self { folder: folder.into(), ballast: format!("{folder}/ballast") }
    }

    pub fn fill(&self) {
        let mut ballast = File::create(&self.ballast).unwrap();
        let error = io::copy(&mut io::repeat(1), &mut ballast).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::StorageFull);
    }

    /// `ro` or `rw`.
    pub fn remount(&self, mode: &str) {
        run(&format!("mount -o remount,bind,{mode} {}", self.folder));
    }

    pub fn free(&self) {
        fs::remove_file(&self.ballast).unwrap();
    }
}
