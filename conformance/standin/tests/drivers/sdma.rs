//! Creating SDMA queues through ROCr, and going on with the proxy where that fails.

use symgpu_hal::{Platform, Result};
use symgpu_team::{DmaMode, DmaOptions, DmaQueues, TeamOptions};

use crate::child::on_each;
use crate::rig::{self, Driver, HIP_7_2};

const GFX942: (&str, &str) = ("SYMGPU_STANDIN_ARCHITECTURE", "gfx942");

/// Why two ranks get no hardware rings, or an empty text if they do. No queue may be left afterwards.
fn refusal(driver: Driver, channels: usize) -> Result<String> {
    let options = DmaOptions::new().hardware_rings(true).channels(channels);
    let modes = TeamOptions::new().threads(&Platform::new(driver.load()?), 2, |team| {
        Ok(DmaQueues::with_options(&team, options.clone())?.mode().clone())
    })?;
    assert_eq!((&modes[0], rig::complaints(2)), (&modes[1], Vec::new()));
    Ok(if let DmaMode::Proxy { reason, .. } = &modes[0] { reason.clone() } else { String::new() })
}

#[test]
fn each_link_takes_queues_of_its_own_engine_until_they_run_out() {
    on_each(&[HIP_7_2], &[GFX942, ("SYMGPU_STANDIN_SDMA_QUEUES", "2")], |driver| {
        assert!(refusal(driver, 3).unwrap().contains("no free SDMA queue"));
        assert_eq!(refusal(driver, 2).unwrap(), "");
    });
}

#[test]
fn a_runtime_that_hides_the_pointers_leaves_the_proxy() {
    on_each(&[HIP_7_2], &[GFX942], |driver| {
        rig::fail("hsa_amd_queue_get_info", 2, 0x1001);
        assert!(refusal(driver, 1).unwrap().contains("upgrade"));
    });
}

#[test]
fn an_architecture_with_other_packets_leaves_the_proxy() {
    on_each(&[HIP_7_2], &[], |driver| {
        assert!(refusal(driver, 1).unwrap().contains("not on gfx1100"));
    });
}
