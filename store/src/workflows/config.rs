//! `config get` and `config set`.

use std::collections::BTreeMap;

use crate::history::{SETTINGS, Setting};
use crate::storage::{Intent, key};
use crate::{Error, Result, Store, Task};

impl Store {
    fn settings(&self) -> impl Iterator<Item = &'static Setting> {
        let of_features = self.features.iter().flat_map(|feature| feature.settings);
        [&Setting::UNDO_WINDOW].into_iter().chain(of_features)
    }

    fn setting_named(&self, name: &str) -> Result<&'static Setting> {
        let plain = name.trim().to_lowercase().replace(['_', '.'], "-");
        self.settings().find(|setting| setting.key == plain).ok_or_else(|| {
            let known: Vec<_> = self.settings().map(|setting| setting.key).collect();
            Error::invalid("setting", name, format!("the settings are {}", known.join(", ")))
        })
    }

    /// The values in force for `repo`, or for the store: one setting, or all.
    pub fn config(
        &self,
        task: &Task,
        repo: Option<&str>,
        name: Option<&str>,
    ) -> Result<BTreeMap<String, String>> {
        repo.map(|repo| self.repo(task, repo)).transpose()?;
        let only = name.map(|name| self.setting_named(name)).transpose()?;
        let wanted =
            self.settings().filter(|setting| only.is_none_or(|only| only.key == setting.key));
        wanted.map(|setting| Ok((setting.key.to_owned(), self.setting(repo, setting)?))).collect()
    }

    /// An empty `value` removes the setting.
    pub fn set_config(
        &self,
        task: &Task,
        repo: Option<&str>,
        name: &str,
        value: &str,
    ) -> Result<()> {
        repo.map(|repo| self.repo(task, repo)).transpose()?;
        let (setting, value) = (self.setting_named(name)?, value.trim());
        let key = key(&[repo.unwrap_or_default().as_bytes(), setting.key.as_bytes()]);
        self.records().transact(
            task,
            Intent::new("config", repo, format!("{} = {value}", setting.key)),
            |transaction| {
                transaction.remove(&SETTINGS, &key);
                if value.is_empty() {
                    Ok(())
                } else {
                    (setting.check)(value)
                        .and_then(|()| transaction.set(&SETTINGS, &key, &value.to_owned()))
                }
            },
        )
    }
}
