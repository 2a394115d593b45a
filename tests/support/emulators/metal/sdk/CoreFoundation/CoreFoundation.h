// As much of Apple's header as metal-cpp needs to compile without Xcode.
#pragma once

#include <dispatch/dispatch.h>
#include <mach/mach.h>
#include <math.h>
#include <stddef.h>
#include <string.h>

typedef double CFTimeInterval;
typedef const struct __CFString* CFStringRef;
