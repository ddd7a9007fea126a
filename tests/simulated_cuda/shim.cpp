// The parts of a CUDA back end that torch accepts only from C++.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <utility>

namespace {

const c10::Device kCard(c10::kCUDA, 0);
constexpr int kStreamsInPool = 32;  // as in torch, which hands them out in turn
c10::StreamId current_stream = 0;
c10::StreamId newest_stream = 0;

c10::Stream stream_with(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kCard, id); }

}  // namespace

extern "C" {
bool is_capturing = false;
}

// Streams are only names here. All work is done at once, so events have nothing to order.
struct CardGuard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override { return kCard; }
  c10::Device exchangeDevice(c10::Device) const override { return kCard; }
  c10::Stream getStream(c10::Device) const noexcept override { return stream_with(current_stream); }
  c10::Stream getNewStream(c10::Device, int) const override {
    newest_stream = newest_stream % kStreamsInPool + 1;
    return stream_with(newest_stream);
  }
  c10::Stream exchangeStream(c10::Stream next) const noexcept override {
    return stream_with(std::exchange(current_stream, next.id()));
  }
  bool isStreamCapturing(const c10::Stream&) const override { return is_capturing; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, CardGuard);

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks)

}  // namespace at

// A tensor's device is a protected member, which a subclass can reach.
struct MovableTensor : c10::TensorImpl {
  void set_device(c10::Device device) { device_opt_ = device; }
};

// Change the device that a tensor and its storage claim to be on. No data moves.
extern "C" void set_label(c10::TensorImpl* tensor, bool on_card) {
  const c10::Device device = on_card ? kCard : c10::Device(c10::kCPU);
  tensor->_change_backend_component_keys(device);
  static_cast<MovableTensor*>(tensor)->set_device(device);
  if (tensor->has_storage()) {
    auto* storage = tensor->unsafe_storage().unsafeGetStorageImpl();
    storage->_mutable_data_ptr_no_checks().unsafe_set_device(device);
  }
}
