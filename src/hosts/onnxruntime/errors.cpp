#include "hosts/onnxruntime/errors.h"

#include <cstdio>
#include <new>

namespace kvx::ort {

void check(const abi::Api* api, abi::Status* status) {
  if (!status) return;
  const std::runtime_error error(abi::GetErrorMessage(api, status));
  abi::ReleaseStatus(api, status);
  throw error;
}

bool succeeded(const abi::Api* api, abi::Status* status) noexcept {
  if (!status) return true;
  abi::ReleaseStatus(api, status);
  return false;
}

abi::Status* current_error(const abi::Api* api, const char* subject) noexcept {
  const auto status = [&](abi::ErrorCode code, const char* reason) {
    // The message is on the stack, as memory may be what ran out.
    char message[1024];
    std::snprintf(message, sizeof message, "kvx: %s: %s", subject, reason);
    return abi::CreateStatus(api, code, message);
  };
  try {
    throw;
  } catch (const Refusal& error) {
    return status(abi::ErrorCode::kNotImplemented, error.what());
  } catch (const std::logic_error& error) {
    return status(abi::ErrorCode::kInvalidArgument, error.what());
  } catch (const std::bad_alloc&) {
    return status(abi::ErrorCode::kFail, "memory ran out. Pass fewer tokens at a time.");
  } catch (const std::exception& error) {
    return status(abi::ErrorCode::kFail, error.what());
  } catch (...) {
    return status(abi::ErrorCode::kFail, "an unknown exception was thrown.");
  }
}

}  // namespace kvx::ort
