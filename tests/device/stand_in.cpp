// A PrivateUse1 device whose memory is the host's and whose kernels are the CPU's.
// Like CUDA, it refuses operations that mix devices. It also reports each point at which
// the host would have had to wait for a GPU.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

namespace {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// Waits

void (*listener)(const char*) = nullptr;
// Grows whenever the host has caught up with the device. An event remembers its value.
std::atomic<intptr_t> catch_ups{1};
// The fallback's own copies to and from the host are not the program's.
thread_local bool inside_kernel = false;

void wait_for_device(const std::string& cause) {
  if (inside_kernel) return;
  ++catch_ups;
  if (listener) listener(cause.c_str());
}

// Memory, streams and events

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    return {data, data, &c10::free_cpu, kDevice};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} allocator;

void resize_storage(const c10::Storage& storage, size_t bytes) {
  auto memory = allocator.allocate(bytes);
  allocator.copy_data(memory.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(bytes);
}

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void*) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

struct Guard : c10::impl::NoOpDeviceGuardImpl<kType> {
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Stream getDefaultStream(c10::Device) const override { return getStream(kDevice); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return getStream(kDevice); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(kDevice); }
  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(catch_ups.load());
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void* event) const override {
    if (reinterpret_cast<intptr_t>(event) == catch_ups) wait_for_device("a wait for an event");
  }
  void synchronizeStream(const c10::Stream&) const override { wait_for_device("a wait for the stream"); }
  void synchronizeDevice(c10::DeviceIndex) const override { wait_for_device("a wait for the device"); }
};

const bool registered = [] {
  c10::SetAllocator(kType, &allocator);
  c10::impl::registerDeviceGuard(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

// The operations that the fallback itself is made of

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device>,
             optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<at::Device>, optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, c10::dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& self, IntArrayRef sizes, optional<at::MemoryFormat>) {
  if (self.sizes() != sizes) {
    self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    size_t needed = (self.storage_offset() + self.numel()) * self.itemsize();
    if (needed > self.storage().nbytes()) resize_storage(self.storage(), needed);
  }
  return self;
}

Tensor host_alias(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(at::kCPU));
}

// The fallback gets its arguments from here. With copies, batch norm's running statistics would never move,
// because its schema does not say that it writes them. An empty tensor is an output that will be resized.
std::vector<Tensor> host_aliases(at::TensorList tensors) {
  std::vector<Tensor> aliases;
  for (const Tensor& tensor : tensors) aliases.push_back(tensor.numel() ? host_alias(tensor) : tensor.cpu());
  return aliases;
}

Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (to.numel() == 0) return to;
  // CUDA synchronizes its stream after a blocking copy in either direction.
  if (!non_blocking && from.is_cpu() != to.is_cpu()) {
    wait_for_device(to.is_cpu() ? "a copy to the host" : "a copy to the device");
  }
  host_alias(to).copy_(host_alias(from));
  return to;
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  return copy(from, resize(to, from.sizes(), {}), false);
}

Tensor& set_strided(Tensor& self, at::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  auto* impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  if (strides.size() == sizes.size()) {
    impl->set_sizes_and_strides(sizes, strides);
  } else {
    impl->set_sizes_contiguous(sizes);
  }
  return self;
}

Tensor& set_storage(Tensor& self, at::Storage storage) {
  return set_strided(self, storage, 0, {static_cast<int64_t>(storage.nbytes() / self.itemsize())}, {1});
}

// Lets `parameter.data = ...` and Module.to cross devices in place, as between the CPU and CUDA.
bool can_swap_data(const Tensor&, const Tensor&) { return true; }

// Every other operation

void check_device(const Tensor& tensor, const c10::Argument& argument, const std::string& operation) {
  bool written = argument.alias_info() && argument.alias_info()->isWrite();
  TORCH_CHECK(!tensor.defined() || !tensor.is_cpu() || (tensor.dim() == 0 && !written),
              "Expected all tensors to be on the same device, but `", argument.name(), "` of ", operation,
              " is on the CPU.");
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  const std::string& name = op.schema().name();
  auto values = torch::jit::last(stack, arguments.size());
  bool has_mask = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (values[i].isTensor()) {
      check_device(values[i].toTensor(), arguments[i], name);
    } else if (values[i].isTensorList()) {
      for (const Tensor& tensor : values[i].toTensorVector()) check_device(tensor, arguments[i], name);
    } else if (values[i].isOptionalTensorList()) {
      // These are indices, which CUDA also takes from the host.
      for (const auto& index : values[i].toOptionalTensorVector()) {
        has_mask |= index && index->defined() && index->scalar_type() == at::kBool;
      }
    }
  }
  // Indexing carries that tag whatever its indices are, but waits only for a mask.
  bool shape_needs_values = name != "aten::index" && op.hasTag(at::Tag::dynamic_output_shape);
  if (has_mask || shape_needs_values || op.hasTag(at::Tag::data_dependent_output)) wait_for_device(name);
  bool outer = std::exchange(inside_kernel, true);
  auto restore = c10::make_scope_exit([outer] { inside_kernel = outer; });
  at::native::cpu_fallback(op, stack);
}

}  // namespace

// Calls `callback` at every wait from now on. Events that were recorded earlier count as passed.
extern "C" void listen_for_waits(void (*callback)(const char*)) {
  listener = callback;
  ++catch_ups;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("_to_cpu", host_aliases);
  m.impl("_copy_from", copy);
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("set_.source_Storage", set_storage);
  m.impl("set_.source_Storage_storage_offset", set_strided);
  m.impl("_has_compatible_shallow_copy_type", can_swap_data);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  // torch's own versions of these would not reach the fallback.
  for (const char* name : {"convolution", "convolution_backward", "index.Tensor"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFallthrough());
}
