package watch_test

import (
	"flag"
	"log"
	"os"
	"runtime"
	"strconv"
	"testing"
)

// TestMain adds a parallel slot for the test that only waits, unless the caller
// has chosen a number.
func TestMain(m *testing.M) {
	if err := flag.Set("test.parallel", strconv.Itoa(runtime.GOMAXPROCS(0)+1)); err != nil {
		log.Fatal(err)
	}
	os.Exit(m.Run())
}
