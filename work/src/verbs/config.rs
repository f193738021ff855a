//! `config get` and `config set`.

use std::collections::BTreeMap;

use sbx_store::history::{SETTINGS, Setting};
use sbx_store::storage::{Intent, key};
use sbx_store::{Error, Result, Store, Task};

fn settings(store: &Store) -> impl Iterator<Item = &'static Setting> {
    let of_features = store.features.iter().flat_map(|feature| feature.settings);
    [&Setting::UNDO_WINDOW, &Setting::SANDBOX_KIND].into_iter().chain(of_features)
}

fn setting_named(store: &Store, name: &str) -> Result<&'static Setting> {
    let plain = name.trim().to_lowercase().replace(['_', '.'], "-");
    settings(store).find(|setting| setting.key == plain).ok_or_else(|| {
        let known: Vec<_> = settings(store).map(|setting| setting.key).collect();
        Error::invalid("setting", name, format!("the settings are {}", known.join(", ")))
    })
}

/// The values in force for `repo`, or for the store: one setting, or all.
pub fn config(
    store: &Store,
    task: &Task,
    repo: Option<&str>,
    name: Option<&str>,
) -> Result<BTreeMap<String, String>> {
    repo.map(|repo| store.repo(task, repo)).transpose()?;
    let only = name.map(|name| setting_named(store, name)).transpose()?;
    let wanted = settings(store).filter(|setting| only.is_none_or(|only| only.key == setting.key));
    wanted.map(|setting| Ok((setting.key.to_owned(), store.setting(repo, setting)?))).collect()
}

/// An empty `value` removes the setting.
pub fn set_config(
    store: &Store,
    task: &Task,
    repo: Option<&str>,
    name: &str,
    value: &str,
) -> Result<()> {
    repo.map(|repo| store.repo(task, repo)).transpose()?;
    let (setting, value) = (setting_named(store, name)?, value.trim());
    let key = key(&[repo.unwrap_or_default().as_bytes(), setting.key.as_bytes()]);
    store.records().transact(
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
