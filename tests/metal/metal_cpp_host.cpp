// A host that defines metal-cpp's symbols, as MLX does. It also holds kvx's constants to Apple's.
#define NS_PRIVATE_IMPLEMENTATION
#define MTL_PRIVATE_IMPLEMENTATION
#include <kvx/kvx.h>

#include <Metal/Metal.hpp>
#include <cstddef>

#include "metal/objc.h"

namespace own = kvx::metal;

constexpr bool same(own::Unsigned kvx_value, own::Unsigned apples) { return kvx_value == apples; }

static_assert(same(own::kUTF8StringEncoding, NS::UTF8StringEncoding));
static_assert(same(own::kStorageModeShared, MTL::StorageModeShared));
static_assert(same(own::kResourceStorageModeShared, MTL::ResourceStorageModeShared));
static_assert(same(own::kMathModeSafe, MTL::MathModeSafe));
static_assert(same(own::kMathFloatingPointFunctionsPrecise,
                   MTL::MathFloatingPointFunctionsPrecise));
static_assert(same(own::kLanguageVersion3_0, MTL::LanguageVersion3_0));
static_assert(same(own::kDataTypeBool, MTL::DataTypeBool));
static_assert(same(own::kDispatchTypeConcurrent, MTL::DispatchTypeConcurrent));
static_assert(same(own::kBarrierScopeBuffers, MTL::BarrierScopeBuffers));
static_assert(same(own::kResourceUsageWrite, MTL::ResourceUsageWrite));
static_assert(same(own::kCommandBufferStatusCommitted, MTL::CommandBufferStatusCommitted));
static_assert(same(own::kCommandBufferStatusCompleted, MTL::CommandBufferStatusCompleted));
static_assert(same(own::kCommandBufferStatusError, MTL::CommandBufferStatusError));
static_assert(same(own::kCommandBufferErrorTimeout, MTL::CommandBufferErrorTimeout));
static_assert(same(own::kCommandBufferErrorAccessRevoked, MTL::CommandBufferErrorAccessRevoked));
static_assert(same(own::kCommandBufferErrorNotPermitted, MTL::CommandBufferErrorNotPermitted));
static_assert(same(own::kCommandBufferErrorOutOfMemory, MTL::CommandBufferErrorOutOfMemory));
static_assert(sizeof(own::Size) == sizeof(MTL::Size));
static_assert(offsetof(own::Size, depth) == offsetof(MTL::Size, depth));

kvx_status lend(MTL::CommandBuffer* commands) { return kvx_set_metal_commands(commands, nullptr); }
