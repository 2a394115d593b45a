#pragma once

typedef const struct objc_selector* SEL;
struct objc_object {};
typedef objc_object* id;

extern "C" SEL sel_registerName(const char* name);
extern "C" void* objc_lookUpClass(const char* name);
extern "C" void* objc_getProtocol(const char* name);
