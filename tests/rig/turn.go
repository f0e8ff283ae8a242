package rig

import (
	"flag"
	"log"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
	"time"
)

// turnPatience is how long a suite waits for its turn. "go test" kills one after 11 minutes in all.
const turnPatience = 5 * time.Minute

// RunInTurn is TestMain for a suite that holds whole clusters to deadlines. Its tests mostly wait, so
// parallel of them run at once, unless -parallel says otherwise. Two such suites side by side would
// starve each other's elections and leases, so they take turns.
func RunInTurn(m *testing.M, parallel int) {
	if err := flag.Set("test.parallel", strconv.Itoa(parallel)); err != nil {
		log.Fatal(err)
	}
	flag.Parse()
	for began := time.Now(); !testing.Short() && time.Since(began) < turnPatience; time.Sleep(pollInterval) {
		turn, err := lockFile(filepath.Join(cacheDir(), "turn"), syscall.LOCK_EX|syscall.LOCK_NB)
		if err == nil {
			defer turn.Close()
			break
		}
	}
	m.Run()
}
