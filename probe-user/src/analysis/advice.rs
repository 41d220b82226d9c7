//! Which methods would be worth counting.

use crate::model::{Method, MethodId, Profile};

/// The application's methods that used the most CPU, their calls into the JDK and native code included.
pub fn hottest_own_methods(profile: &Profile, count: usize) -> Vec<MethodId> {
    let is_own: Vec<_> = profile.methods.iter().map(can_be_suggested).collect();
    let mut owners: Vec<Option<MethodId>> = Vec::with_capacity(profile.contexts.len());
    let mut times = vec![0.0; profile.methods.len()];
    for context in &profile.contexts {
        let owner = Some(context.method)
            .filter(|&method| is_own[method as usize])
            .or_else(|| owners[context.parent? as usize]);
        owner.into_iter().for_each(|owner| times[owner as usize] += context.cpu.ns);
        owners.push(owner);
    }
    let mut ids: Vec<_> = (0..).zip(&times).filter(|(_, ns)| **ns > 0.0).map(|(id, _)| id).collect();
    ids.sort_by(|&a, &b| f64::total_cmp(&times[b as usize], &times[a as usize]));
    ids.truncate(count);
    ids
}

/// The name will be pasted into a root shell, so it must hold nothing that a shell would act on.
fn can_be_suggested(method: &Method) -> bool {
    method.is_application()
        && method.qualified_name().chars().all(|letter| letter.is_alphanumeric() || "._$<>".contains(letter))
}
