package standby

import (
	"flag"
	"log"
	"os"
	"testing"
)

// TestMain runs many tests at once, unless the caller has chosen a number: they
// spend their time waiting for elections and timeouts.
func TestMain(m *testing.M) {
	if err := flag.Set("test.parallel", "8"); err != nil {
		log.Fatal(err)
	}
	os.Exit(m.Run())
}
