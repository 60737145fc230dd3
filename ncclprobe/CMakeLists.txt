cmake_minimum_required(VERSION 3.18)
project(ncclprobe CXX)

set(NCCLPROBE_SANITIZER "" CACHE STRING "What to pass to -fsanitize, such as thread")
option(NCCLPROBE_WERROR "Treat warnings as errors" ON)
option(NCCLPROBE_TESTS "Build the doubles and the test programs" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
add_compile_options(-Wall -Wextra -Wshadow $<$<BOOL:${NCCLPROBE_WERROR}>:-Werror>)
if(NCCLPROBE_SANITIZER)
  add_compile_options(-fsanitize=${NCCLPROBE_SANITIZER} -fno-sanitize-recover=all -g -O1)
  add_link_options(-fsanitize=${NCCLPROBE_SANITIZER})
endif()
find_package(Threads REQUIRED)

add_library(ncclprobe SHARED
  src/collectives.cc src/communicators.cc src/lifetime.cc src/notice.cc src/profiler.cc
  src/real.cc src/ring.cc)
# The probe needs no C++ run time. Preloading this machine's would displace the newer one that a
# trainer's environment may bring.
target_compile_options(ncclprobe PRIVATE -fno-exceptions -fno-rtti -fno-threadsafe-statics)
target_link_options(ncclprobe PRIVATE
  LINKER:--as-needed LINKER:-z,nodelete
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/exports.map")
target_link_libraries(ncclprobe PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)

if(NCCLPROBE_TESTS)
  add_subdirectory(tests)
endif()
