package lease

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAFullQueueRunsJobsInOrderAndLetsGoOfThoseWhoHaveLeft(t *testing.T) {
	var q confirmationQueue
	finish := make(chan struct{})
	defer close(finish)
	for range maxConfirming {
		q.add(t.Context(), func() { <-finish })
	}
	ran := make(chan string, 4)
	leaving, leave := context.WithCancel(t.Context())
	q.add(t.Context(), func() { ran <- "first" })
	q.add(leaving, func() { ran <- "left" })
	q.add(t.Context(), func() { ran <- "last" })

	leave()
	require.Equal(t, "left", <-ran)
	finish <- struct{}{}
	require.Equal(t, "first", <-ran)
	require.Equal(t, "last", <-ran)
}
