//! Misuse that the types rule out. Each is compiled twice and differs in one line, so the version that must
//! fail cannot do so for another reason.

macro_rules! misuse {
    ($($name:ident: $before:literal, right $right:literal, wrong $wrong:literal, $after:literal;)*) => {$(
        #[doc = misuse!(@example "no_run", $before, $right, $after)]
        #[doc = misuse!(@example "compile_fail", $before, $wrong, $after)]
        mod $name {}
    )*};
    (@example $kind:literal, $($line:literal),*) => {
        concat!(
            "```", $kind, "\nuse symgpu_hal::*;\nuse symgpu_kernels::*;\nuse symgpu_team::*;\n",
            "fn check(team: &Team, stream: &Stream, kernel: &Kernel) -> Result<()> {\n",
            "let (mut a, mut b) = (stream.zeros::<u32>(8)?, stream.zeros::<u32>(8)?);\n",
            "let mut pinned = stream.device().pinned::<u32>(8)?;\n",
            $($line, "\n",)* "Ok(()) }\n```\n"
        )
    };
}

misuse! {
    a_view_outlives_its_buffer: "let view = a.slice(..)?;",
        right "drop(b);", wrong "drop(a);", "stream.download(&view)?;";
    a_copy_has_one_buffer_at_both_ends: "",
        right "stream.copy(&mut a, &b)?;", wrong "stream.copy(&mut a, &a)?;", "";
    two_mutable_views_overlap: "let mut first = a.slice_mut(..5)?;",
        right "let _ = b.slice_mut(3..)?;", wrong "let _ = a.slice_mut(3..)?;", "stream.fill(&mut first, 0)?;";
    work_writes_through_a_shared_view: "",
        right "let mut view = a.slice_mut(..)?;", wrong "let mut view = a.slice(..)?;", "stream.fill(&mut view, 0)?;";
    a_copy_changes_the_element_type: "",
        right "let c = stream.zeros::<u32>(8)?;", wrong "let c = stream.zeros::<f32>(8)?;", "stream.copy(&mut a, &c)?;";
    an_element_has_invalid_bit_patterns: "",
        right "stream.alloc::<u8>(1)?;", wrong "stream.alloc::<bool>(1)?;", "";
    device_memory_yields_a_slice: "",
        right "pinned.as_slice()?;", wrong "a.as_slice()?;", "";
    symmetric_memory_yields_a_slice: "let shared = team.alloc::<u32>(8)?;",
        right "pinned.as_slice()?;", wrong "shared.as_slice()?;", "";
    work_writes_pinned_memory_under_a_slice: "let slice = pinned.as_slice()?;",
        right "stream.copy(&mut b, &a)?;", wrong "stream.copy(&mut pinned, &a)?;", "let _ = slice.len();";
    work_reads_pinned_memory_under_a_mutable_slice: "let slice = pinned.as_mut_slice()?;",
        right "stream.copy(&mut a, &b)?;", wrong "stream.copy(&mut a, &pinned)?;", "slice.fill(0);";
    a_buffer_gets_a_second_owner: "",
        right "let _ = Clone::clone(stream);", wrong "let _ = Clone::clone(&a);", "";
    safe_code_launches_a_kernel: "let shape = Launch::new(1, 1);",
        right "unsafe { stream.launch(kernel, shape, &[&a]) }?;", wrong "stream.launch(kernel, shape, &[&a])?;", "";
    a_kernel_gets_ordinary_host_memory: "",
        right "let data = pinned;", wrong "let data = vec![0u32; 8];",
        "unsafe { stream.launch(kernel, Launch::new(1, 1), &[&data]) }?;";
    safe_code_loads_a_binary: "",
        right "stream.device().load_ptx([0])?;", wrong "stream.device().load_binary(&[0])?;", "";
    safe_code_frees_through_the_backend: "let backend = stream.platform().backend();",
        right "unsafe { backend.free(0, 256) }?;", wrong "backend.free(0, 256)?;", "";
    a_foreign_type_passes_a_shared_view_off_as_writable: "struct Mine(Pinned<u32>);",
        right "impl Mine {", wrong "impl AsView<u32> for Mine {",
        "fn view(&self) -> View<'_, u32> { self.0.view() } }";
    a_foreign_element_makes_a_shared_view_writable: "struct Mine; trait Own<T> { fn view_mut(&mut self) -> ViewMut<'_, T>; }",
        right "impl Own<Mine> for View<'_, Mine> {", wrong "impl AsViewMut<Mine> for View<'_, Mine> {",
        "fn view_mut(&mut self) -> ViewMut<'_, Mine> { todo!() } }";
    a_foreign_element_gives_a_buffer_another_view: "struct Mine; trait Own<T> { fn view(&self) -> View<'_, T>; }",
        right "impl Own<Mine> for Buffer<u8> {", wrong "impl AsView<Mine> for Buffer<u8> {",
        "fn view(&self) -> View<'_, Mine> { todo!() } }";
    a_scope_ends_on_another_thread: "",
        right "let moved = a;", wrong "let moved = NoGrowth::enter();", "std::thread::spawn(move || drop(moved));";
}
