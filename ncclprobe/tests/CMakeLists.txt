include_directories(../src)

# Both stand in for libnccl.so.2. Their calls to their own functions go through the PLT, as NCCL's do.
add_library(nccl_double SHARED double/api.cc double/gpu.cc double/plugin_host.cc double/world.cc)
add_library(nccl_null SHARED null_nccl.cc)
target_link_libraries(nccl_double PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
target_compile_options(nccl_double PRIVATE -O0)
foreach(name double null)
  set_target_properties(nccl_${name} PROPERTIES
    OUTPUT_NAME nccl SOVERSION 2 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${name})
endforeach()

add_executable(cost cost.cc)
target_link_libraries(cost PRIVATE nccl_null)

# The probe is compiled in, so that the sanitizers see the reader and the writers share one mapping.
get_target_property(probe_sources ncclprobe SOURCES)
list(TRANSFORM probe_sources PREPEND ${PROJECT_SOURCE_DIR}/)
add_executable(stress stress.cc ${probe_sources})
target_link_options(stress PRIVATE LINKER:--no-as-needed)
target_link_libraries(stress PRIVATE nccl_null ${CMAKE_DL_LIBS} Threads::Threads)
