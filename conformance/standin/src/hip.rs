//! The HIP runtime's functions, as `hip_runtime_api.h` declares them.

use std::ffi::c_char;
use std::slice;

use symgpu_hal::raw::{Address, DeviceInfo, Launch, LinkKind};

use crate::driver::status::{self, INVALID_VALUE, NOT_SUPPORTED};
use crate::driver::{
    DEVICE, Destructor, Handle, IpcHandle, LAST_ERROR, Out, Reply, Vendor, require, setting, write_text,
};

/// Its wavefronts are 32 wide, as the warps of the PTX are.
pub(crate) const ARCHITECTURE: &str = "gfx1100";

const HOST_COHERENT: u32 = 0x4000_0000;
const PROPERTIES_BYTES: usize = 1472;
const ARCHITECTURE_OFFSET: usize = 1160;

fn attribute(info: &DeviceInfo, attribute: u32) -> Reply<i32> {
    Ok(match attribute {
        10 => info.cooperative_launch.into(),
        26..=28 => info.max_block[attribute as usize - 26],
        29..=31 => info.max_grid[attribute as usize - 29],
        56 => info.max_threads_per_block,
        57 => info.max_threads_per_multiprocessor,
        63 => info.multiprocessors,
        74 => info.max_shared_memory_per_block as u32,
        87 => info.warp_size,
        _ => return Err(INVALID_VALUE.into()),
    } as i32)
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> i32 {
    LAST_ERROR.take()
}

crate::exports! {
    call: Vendor::Hip;

    fn hipInit(flags: u32) { call.start(flags) }
    fn hipRuntimeGetVersion(out: Out<i32>) { out.set(call.version()) }
    fn hipDrvGetErrorName(code: i32, out: Out<*const c_char>) { out.set(status::describe(code)?) }
    fn hipDrvGetErrorString(code: i32, out: Out<*const c_char>) { out.set(status::describe(code)?) }

    fn hipGetDeviceCount(out: Out<i32>) { out.set(call.device_count()? as i32) }
    fn hipGetDevice(out: Out<i32>) { out.set(DEVICE.get() as i32) }
    fn hipSetDevice(device: i32) { call.ordinal(device).map(|device| DEVICE.set(device)) }
    fn hipDeviceGetName(name: *mut u8, length: i32, device: i32) {
        write_text(name, length as usize, &call.info(device)?.name)
    }
    // As on GPUs that have no serial number.
    fn hipDeviceGetUuid(out: Out<[u8; 16]>, device: i32) { call.ordinal(device).and(out.set([0; 16])) }
    fn hipDeviceGetPCIBusId(text: *mut u8, length: i32, device: i32) {
        write_text(text, length as usize, &format!("0000:{:02x}:00.0", call.ordinal(device)? + 1))
    }
    fn hipDeviceTotalMem(out: Out<u64>, device: i32) { out.set(call.info(device)?.total_memory) }
    fn hipDeviceGetAttribute(out: Out<i32>, which: u32, device: i32) {
        out.set(attribute(&call.info(device)?, which)?)
    }
    fn hipGetDevicePropertiesR0600(properties: *mut u8, device: i32) {
        call.ordinal(device)?;
        let architecture = setting("ARCHITECTURE").unwrap_or_else(|| format!("{ARCHITECTURE}:xnack-"));
        properties.write_bytes(0, PROPERTIES_BYTES);
        write_text(properties.add(ARCHITECTURE_OFFSET), 256, &architecture)
    }
    fn hipDeviceCanAccessPeer(out: Out<i32>, device: i32, peer: i32) { out.set(call.is_peer(device, peer)?.into()) }
    fn hipExtGetLinkTypeAndHopCount(device: i32, peer: i32, kind: Out<u32>, hops: Out<u32>) {
        // The mock's NVLink stands for xGMI.
        kind.set(if call.link(device, peer)?.kind == LinkKind::NvLink { 4 } else { 2 }).and(hops.set(1))
    }
    fn hipDeviceEnablePeerAccess(peer: i32, flags: u32) { call.enable_peer(peer, flags) }
    fn hipDeviceGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) { least.set(1).and(greatest.set(-1)) }
    fn hipThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) { call.exchange_mode(mode) }

    fn hipMalloc(out: Out<Address>, bytes: usize) { out.set(call.allocate(bytes)?) }
    fn hipExtMallocWithFlags(out: Out<Address>, bytes: usize, flags: u32) {
        require(matches!(flags, 1 | 3), NOT_SUPPORTED, "such memory is not coherent while kernels run")?;
        out.set(call.allocate_fine_grained(bytes)?)
    }
    fn hipFree(address: Address) { call.free(address) }
    fn hipMemGetInfo(free: Out<usize>, total: Out<usize>) {
        call.memory_figures().and_then(|figures| free.set(figures.0).and(total.set(figures.1)))
    }
    fn hipHostMalloc(out: Out<Address>, bytes: usize, flags: u32) {
        require(flags & !3 == HOST_COHERENT, NOT_SUPPORTED, "such memory may not be coherent while kernels run")?;
        out.set(call.allocate_pinned(bytes, flags)?)
    }
    fn hipHostFree(host: Address) { call.free_pinned(host) }
    fn hipHostRegister(host: Address, bytes: usize, flags: u32) { call.register(host, bytes, flags) }
    fn hipHostUnregister(host: Address) { call.unregister(host) }
    fn hipHostGetDevicePointer(out: Out<Address>, host: Address, flags: u32) {
        out.set(call.other_side(host, flags)?)
    }

    fn hipStreamCreateWithPriority(out: Out<Handle>, flags: u32, priority: i32) {
        out.set(call.create_stream(flags, priority)?)
    }
    fn hipStreamDestroy(stream: Handle) { call.destroy_stream(stream) }
    fn hipStreamGetDevice(stream: Handle, out: Out<i32>) { out.set(call.device_of(stream)? as i32) }
    fn hipStreamQuery(stream: Handle) { call.query_stream(stream) }
    fn hipStreamWaitEvent(stream: Handle, event: Handle, flags: u32) { call.wait(stream, event, flags) }
    fn hipMemcpyAsync(to: Address, from: Address, bytes: usize, kind: u32, stream: Handle) {
        require(kind == 4, NOT_SUPPORTED, "only hipMemcpyDefault is modelled")?;
        call.copy(stream, to, from, bytes)
    }

    fn hipEventCreate(out: Out<Handle>) { out.set(call.create_event(0)?) }
    fn hipEventDestroy(event: Handle) { call.destroy_event(event) }
    fn hipEventRecord(event: Handle, stream: Handle) { call.record(event, stream) }
    fn hipEventElapsedTime(out: Out<f32>, start: Handle, end: Handle) { out.set(call.milliseconds(start, end)?) }

    fn hipModuleLoadData(out: Out<Handle>, image: *const c_char) {
        out.set(call.load_module(image, &mut String::new())?)
    }
    fn hipModuleUnload(module: Handle) { call.unload_module(module) }
    fn hipModuleGetFunction(out: Out<Handle>, module: Handle, name: *const c_char) {
        out.set(call.function(module, name)?)
    }
    fn hipFuncGetAttribute(out: Out<i32>, which: u32, function: Handle) {
        out.set(call.function_attribute(function, which)?)
    }
    fn hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(
        out: Out<i32>, function: Handle, threads: i32, shared: usize,
    ) {
        out.set(call.occupancy(function, threads, shared)?)
    }
    fn hipModuleLaunchKernel(
        function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32, stream: Handle,
        arguments: *const *const u8, extra: usize,
    ) {
        require(extra == 0, NOT_SUPPORTED, "packed arguments are not modelled")?;
        let launch = Launch::new_3d([gx, gy, gz], [bx, by, bz]).shared_memory(shared as usize);
        call.launch(function, launch, stream, arguments)
    }
    fn hipModuleLaunchCooperativeKernel(
        function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32, stream: Handle,
        arguments: *const *const u8,
    ) {
        let launch = Launch::new_3d([gx, gy, gz], [bx, by, bz]).shared_memory(shared as usize);
        call.launch(function, launch.cooperative(), stream, arguments)
    }

    fn hipStreamBeginCapture(stream: Handle, mode: u32) { call.begin_capture(stream, mode) }
    fn hipStreamEndCapture(stream: Handle, out: Out<Handle>) { out.set(call.end_capture(stream)?) }
    fn hipStreamIsCapturing(stream: Handle, out: Out<u32>) { out.set(call.is_capturing(stream)?.into()) }
    fn hipStreamGetCaptureInfo_v2(
        stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>, tips: Out<*const Handle>,
        count: Out<usize>,
    ) {
        call.describe_capture(stream, status, id, graph, tips, count)
    }
    fn hipStreamUpdateCaptureDependencies(stream: Handle, nodes: *const Handle, count: usize, flags: u32) {
        require(flags == 1, NOT_SUPPORTED, "only setting the dependencies is modelled")?;
        call.set_dependencies(stream, slice::from_raw_parts(nodes, count))
    }
    fn hipGraphGetNodes(graph: Handle, nodes: *mut Handle, count: &mut usize) {
        let all = call.nodes(graph)?;
        *count = if nodes.is_null() { all.len() } else { all.len().min(*count) };
        if !nodes.is_null() {
            nodes.copy_from_nonoverlapping(all.as_ptr(), *count);
        }
        Ok(())
    }
    fn hipGraphNodeGetDependentNodes(node: Handle, dependents: usize, count: Out<usize>) {
        require(dependents == 0, NOT_SUPPORTED, "only counting them is modelled")?;
        count.set(call.dependents(node)?)
    }
    fn hipGraphInstantiateWithFlags(out: Out<Handle>, graph: Handle, flags: u64) {
        out.set(call.instantiate(graph, flags)?)
    }
    fn hipGraphLaunch(executable: Handle, stream: Handle) { call.launch_graph(executable, stream) }
    fn hipGraphExecDestroy(executable: Handle) { call.destroy_executable(executable) }
    fn hipGraphDestroy(graph: Handle) { call.destroy_graph(graph) }
    fn hipUserObjectCreate(out: Out<Handle>, data: usize, destroy: Destructor, references: u32, flags: u32) {
        out.set(call.create_user_object(data, destroy, references, flags)?)
    }
    fn hipUserObjectRelease(object: Handle, references: u32) { call.release_user_object(object, references) }
    fn hipGraphRetainUserObject(graph: Handle, object: Handle, references: u32, flags: u32) {
        call.give_user_object(graph, object, references, flags)
    }

    fn hipIpcGetMemHandle(out: Out<IpcHandle>, address: Address) { out.set(call.ipc_handle(address)?) }
    fn hipIpcOpenMemHandle(out: Out<Address>, handle: IpcHandle, flags: u32) {
        out.set(call.open_ipc(&handle, flags)?)
    }
    fn hipIpcCloseMemHandle(address: Address) { call.close_ipc(address) }
}
