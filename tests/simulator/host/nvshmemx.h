// nvshmem.h has the extensions too.
#pragma once
