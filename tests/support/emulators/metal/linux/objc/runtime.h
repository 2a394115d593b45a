#pragma once

typedef const struct objc_selector* SEL;

extern "C" SEL sel_registerName(const char* name);
extern "C" void* objc_lookUpClass(const char* name);
