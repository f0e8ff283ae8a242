package recent

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// counting returns a question that takes a second, and is answered with how often it was asked.
func counting() func(context.Context) int {
	asked := 0
	return func(context.Context) int {
		time.Sleep(time.Second)
		asked++
		return asked
	}
}

func TestEachCallerSaysHowOldAnAnswerMayBe(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var answer Answer[int]
		ask := counting()
		get := func(maxAge time.Duration) int {
			n, err := answer.Get(t.Context(), maxAge, ask)
			require.NoError(t, err)
			return n
		}
		require.Equal(t, 1, get(time.Hour))
		time.Sleep(time.Minute)
		require.Equal(t, 1, get(time.Hour))
		require.Equal(t, 2, get(time.Minute))
		require.Equal(t, 3, get(0))
	})
}

func TestAQuestionIsSharedAndOutlastsItsCaller(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var answer Answer[int]
		ask := counting()
		impatient, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		_, err := answer.Get(impatient, 0, ask)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.True(t, answer.Pending())

		var callers sync.WaitGroup
		for range 3 {
			callers.Go(func() {
				n, err := answer.Get(t.Context(), 0, ask)
				assert.NoError(t, err)
				assert.Equal(t, 1, n)
			})
		}
		callers.Wait()
		require.False(t, answer.Pending())
	})
}
