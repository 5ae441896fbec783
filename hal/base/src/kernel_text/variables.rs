//! Telling PTX whose modules hold state from PTX whose modules do not.

fn is_in_name(c: char) -> bool {
    c.is_alphanumeric() || "_$%".contains(c)
}

fn names(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c| !is_in_name(c) && c != '.');
    words.filter(|word| word.starts_with(|c: char| is_in_name(c) && !c.is_ascii_digit()))
}

/// Whether the code may use a writable variable in device memory. When in doubt, it says yes.
///
/// Compilers also declare constants that nothing refers to, and name string literals `$str`. Neither counts.
pub fn has_variables(ptx: &[u8]) -> bool {
    let text = String::from_utf8_lossy(ptx);
    // Every load of a module asks this, so only the declarations are split into words.
    let is_used = |name: &str| {
        let is_whole_word = |&(at, _): &(usize, &str)| {
            !text[..at].ends_with(is_in_name) && !text[at + name.len()..].starts_with(is_in_name)
        };
        text.match_indices(name).filter(is_whole_word).nth(1).is_some()
    };
    text.match_indices(".global").any(|(at, _)| {
        let (before, rest) = text.split_at(at);
        // An instruction has `.global` inside its name, and a pointer parameter after `.ptr`.
        let is_declaration = !before.ends_with(is_in_name) && !before.trim_end().ends_with(".ptr");
        is_declaration
            && names(rest.split(';').next().unwrap_or(rest))
                .any(|name| !name.starts_with("$str") && is_used(name))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_variables_that_code_refers_to_count() {
        for (ptx, expected) in [
            (".global .u32 n; .entry k() { ld.global.u32 %r, [n]; }", true),
            (".visible .global\n.align 4 .b8 a[4] = {1}, n[8]; .entry k() { mov.u64 %r, n; }", true),
            (".global .align 4 .u32 n = 3; .entry k() { ld.global.u32 %r, [%a]; }", false),
            (".global .b8 $str$1[2] = {37, 0}; .entry k() { mov.u64 %r, $str$1; }", false),
            (".entry k(.param .u64 .ptr .global .align 1 p) { ld.param.u64 %r, [p]; }", false),
        ] {
            assert_eq!(has_variables(ptx.as_bytes()), expected, "{ptx}");
        }
    }
}
