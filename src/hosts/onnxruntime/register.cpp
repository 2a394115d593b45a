// The library's entry point, and the functions that ONNX Runtime calls for each node.
#include <cstdio>
#include <cstdlib>
#include <list>
#include <map>
#include <mutex>
#include <string_view>

#include "hosts/onnxruntime/errors.h"
#include "hosts/onnxruntime/kernel.h"

namespace kvx::ort {
namespace {

// These are the minor numbers of the releases that the tests have passed on. GroupQueryAttention
// gains attributes without a new opset, and a kernel cannot list those of its node, so in a later
// release it could overlook one.
constexpr int kOldestRelease = 20;
constexpr int kNewestRelease = 32;

struct Operator {
  const char* domain;
  const char* name;
  int first_opset;
  int last_opset;
  std::unique_ptr<Kernel> (*make_kernel)(const Node&);
};

constexpr Operator kOperators[] = {
    {"", "Attention", 23, 24, make_attention},
    {"com.microsoft", "GroupQueryAttention", 1, 1, make_group_query_attention},
};

// ONNX Runtime derives a schema from the first custom operator of each name, and that would hide
// the real schema from shape inference, optimizers and other providers. So the first is a decoy for
// this opset, which no model has. The second declares no arguments, and so fits the real schema.
constexpr int kDecoyOpset = 999;

struct RegisteredOp : abi::CustomOp {
  Operator served;
  int release;
};

const RegisteredOp& registered(const abi::CustomOp* op) {
  return *static_cast<const RegisteredOp*>(op);
}

struct ServedNode {
  const abi::Api* api;
  const char* op_name;
  std::string log_line;
  std::unique_ptr<Kernel> kernel;
};

abi::Status* create_node(const abi::CustomOp* op, const abi::Api* api, const abi::KernelInfo* info,
                         void** result) noexcept {
  const Operator& served = registered(op).served;
  std::string subject;
  try {
    const Node node(api, info, registered(op).release);
    subject = text(served.name, " '", node.name(), "'");
    *result = new ServedNode{api, served.name, "kvx ran " + subject, served.make_kernel(node)};
    return nullptr;
  } catch (...) {
    return current_error(api, subject.c_str());
  }
}

abi::Status* compute_node(void* erased, abi::KernelContext* context) noexcept {
  const ServedNode& node = *static_cast<ServedNode*>(erased);
  try {
    Call call(node.api, context);
    const ScopedThreadHost threads(&call);
    node.kernel->compute(call);
    call.log(node.log_line);
    return nullptr;
  } catch (...) {
    return current_error(node.api, node.op_name);
  }
}

RegisteredOp describe(const Operator& served, int release) {
  RegisteredOp op{{}, served, release};
  op.version = abi::kVersion;
  op.get_name = [](const abi::CustomOp* self) { return registered(self).served.name; };
  op.get_provider = [](const abi::CustomOp*) { return "CPUExecutionProvider"; };
  op.count_inputs = [](const abi::CustomOp*) { return size_t{0}; };
  op.count_outputs = op.count_inputs;
  op.get_first_opset = [](const abi::CustomOp* self) {
    return registered(self).served.first_opset;
  };
  op.get_last_opset = [](const abi::CustomOp* self) { return registered(self).served.last_opset; };
  op.create = create_node;
  op.compute = compute_node;
  op.destroy = [](void* node) { delete static_cast<ServedNode*>(node); };
  return op;
}

// What one copy of ONNX Runtime is given. Its sessions point into this for as long as they live.
class Registration {
 public:
  Registration(const abi::Api* api, int release) : api_(api) {
    for (const Operator& served : kOperators) {
      Operator decoy = served;
      decoy.first_opset = kDecoyOpset;
      decoy.last_opset = kDecoyOpset;
      abi::Domain*& domain = domains_.emplace_back();
      check(api, abi::CreateCustomOpDomain(api, served.domain, &domain));
      for (const Operator& each : {decoy, served}) {
        const RegisteredOp& op = ops_.emplace_back(describe(each, release));
        check(api, abi::CustomOpDomain_Add(api, domain, &op));
      }
    }
  }

  void add_to(abi::SessionOptions* options) const {
    for (abi::Domain* domain : domains_) check(api_, abi::AddCustomOpDomain(api_, options, domain));
  }

 private:
  const abi::Api* api_;
  std::list<RegisteredOp> ops_;
  std::list<abi::Domain*> domains_;
};

// A process may hold several copies of the runtime: its Python module has one, and genai another.
const Registration& registration_for(const abi::Api* api, int release) {
  static std::mutex mutex;
  // The map is never destroyed, as a session may outlive this library's static objects.
  static auto& registrations = *new std::map<std::pair<const abi::Api*, int>, Registration>;
  const std::lock_guard lock(mutex);
  return registrations.try_emplace({api, release}, api, release).first->second;
}

// Returns the minor number of a release "1.x", and the greatest number for any other.
int minor_number(const char* release) {
  int minor = 0;
  return std::sscanf(release, "1.%d", &minor) == 1 ? minor : INT32_MAX;
}

bool tries_newer_releases() {
  const char* value = std::getenv("KVX_ONNXRUNTIME_TRY");
  return value && std::string_view(value) == "1";
}

abi::Status* register_ops(abi::SessionOptions* options, const abi::ApiBase& base) noexcept {
  const int release = minor_number(base.get_release());
  const bool is_too_old = release < kOldestRelease;
  if (is_too_old || (release > kNewestRelease && !tries_newer_releases())) {
    std::fprintf(stderr, "kvx: attention stays stock, as ONNX Runtime %s is not 1.%d to 1.%d. %s\n",
                 base.get_release(), kOldestRelease, kNewestRelease,
                 is_too_old ? "Upgrade it." : "Upgrade kvx, or set KVX_ONNXRUNTIME_TRY=1.");
    return nullptr;
  }
  const abi::Api* api = base.get_api(abi::kVersion);
  if (!api) return nullptr;  // The runtime has printed why.
  try {
    registration_for(api, release).add_to(options);
    return nullptr;
  } catch (...) {
    return current_error(api, "RegisterCustomOps");
  }
}

}  // namespace
}  // namespace kvx::ort

extern "C" [[gnu::visibility("default")]] kvx::ort::abi::Status* RegisterCustomOps(
    kvx::ort::abi::SessionOptions* options, const kvx::ort::abi::ApiBase* base) noexcept {
  return kvx::ort::register_ops(options, *base);
}
