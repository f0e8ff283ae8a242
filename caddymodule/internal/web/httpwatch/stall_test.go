package httpwatch

import (
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAClientIsCutOffOnlyIfItStallsWhileOthersWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var starved, cut atomic.Bool
		guard := guardStalls(io.Discard, stallWait, starved.Load, func() { cut.Store(true) })
		defer guard.stop()
		time.Sleep(10*stallWait + time.Second)
		require.False(t, cut.Load(), "nobody waits")

		starved.Store(true)
		for range 10 {
			_, err := guard.Write([]byte("more"))
			require.NoError(t, err)
			time.Sleep(stallWait)
		}
		require.False(t, cut.Load(), "the client reads")
		time.Sleep(stallWait)
		require.True(t, cut.Load())
	})
}
