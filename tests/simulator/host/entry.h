// Included after a kernel's file: how the scheduler finds the kernel. KERNEL is its name.
#pragma once

// The linker defines these around the section, if the kernel has one.
extern "C" __attribute__((weak, visibility("hidden"))) char __start_block_shared[];
extern "C" __attribute__((weak, visibility("hidden"))) char __stop_block_shared[];

#pragma GCC visibility push(default)
extern "C" {
void kernel_entry(const void* params) { KERNEL(*static_cast<const Params*>(params)); }
int params_bytes() { return sizeof(Params); }
char* shared_start() { return __start_block_shared; }
int shared_bytes() { return __stop_block_shared - __start_block_shared; }
}
#pragma GCC visibility pop
