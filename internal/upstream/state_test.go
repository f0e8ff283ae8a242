package upstream

import (
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest/observer"
)

func TestAStalledLogHoldsUpNoCall(t *testing.T) {
	writing, resume := make(chan string), make(chan struct{})
	defer close(resume)
	core, _ := observer.New(zap.ErrorLevel)
	u := New(zap.New(core, zap.Hooks(func(e zapcore.Entry) error {
		writing <- e.Message
		<-resume
		return nil
	})))
	u.Configure(Config{TokenKey: "t", TLS: TLS{CA: "ca.pem"}})
	u.Suggest(Listing{"http://plain.invalid": {1}})
	run(t, u)

	require.Contains(t, <-writing, "they must be https")
	require.ErrorIs(t, u.Fault(), errNotReached)
}
