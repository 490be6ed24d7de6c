use crate::Devices;
use crate::support::*;
use burn::tensor::Device;
use burn_turboquant::tune::{self, Call, Plan, Tuning};
use burn_turboquant::{Error, PlanSource};
use std::time::Duration;
use tempfile::TempDir;
use turboquant_testkit::{Outcome, register};

pub fn register(devices: &mut Devices) {
    register!(devices.everywhere: a_cache_says_how_it_last_attended);
    register!(devices.alone_on_each_gpu: tuning_leaves_a_live_cache_alone_and_serves_the_next);
}

fn a_cache_says_how_it_last_attended(device: &Device) -> Outcome {
    let (mut kv, tokens) =
        (config().with_profile("absent.toml").init(device)?, Tokens::new(200, device));
    tokens.slice(0..199).append(&mut kv)?;
    assert_eq!(kv.last_plan(), None);
    tokens.slice(199..200).forward(&mut kv);
    let report = kv.last_plan().unwrap();
    assert!(report.to_string().starts_with(&kv.routine().to_string()), "{report}");
    assert!(!matches!(report.source(), PlanSource::Named(_)));
    Ok(())
}

fn tuning_leaves_a_live_cache_alone_and_serves_the_next(device: &Device) -> Outcome {
    let folder = TempDir::new()?;
    let path = folder.path().join("profile.toml");
    let (tokens, tuned_config) = (Tokens::new(256, device), config().with_profile(&path));
    let queries = tokens.slice(255..256).queries;
    let mut live = config().init(device)?;
    tokens.clone().append(&mut live)?;
    let (before, expected) = (contents(&live), live.attend(queries.clone())?);

    let mut tuning = Tuning::default();
    (tuning.calls, tuning.batches, tuning.contexts) = (vec![Call::Decode], vec![2], vec![256]);
    tuning.budget = Duration::from_secs(5);
    assert!(matches!(tuned_config.tune(device, HEADS + 1, &tuning), Err(Error::Tune { .. })));
    let tuned = tuned_config.tune(device, HEADS, &tuning)?;
    let tune::Outcome::Measured { entry, .. } = tuned[0].outcome else { panic!("{tuned:?}") };
    assert_eq!(contents(&live), before);

    let mut next = tuned_config.init(device)?;
    tokens.append(&mut next)?;
    assert_close(next.attend(queries)?, expected, tolerance(&live));
    let report = next.last_plan().unwrap();
    assert_eq!(report.source(), PlanSource::Named(path.into()));
    assert_eq!(
        (report.entry(), report.launch().map(Plan::Attention)),
        (Some(entry.key), Some(entry.plan))
    );
    Ok(())
}
