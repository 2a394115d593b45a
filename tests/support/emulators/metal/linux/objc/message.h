#pragma once

#include <objc/runtime.h>

extern "C" void (*emulated_method(const void* receiver, SEL selector))();

// metal-cpp takes the address of these where its receiver and selector have these names.
#define objc_msgSend (*emulated_method(pObj, selector))
#define objc_msgSend_fpret objc_msgSend
#define objc_msgSend_stret objc_msgSend
