package member

import (
	"slices"
	"strings"
	"sync/atomic"

	"go.uber.org/zap/zapcore"
)

var (
	// flagAdvice begins the warnings that etcd gives at every start, about flags of its own program.
	// The last comes with auth off too, so the manual gives that advice instead.
	flagAdvice = []string{
		"Running http and grpc server on single port",
		"it isn't recommended to use default name",
		"simple token is not cryptographically signed",
	}
	// listenerErrors begins what etcd logs when a listener closes, even if it was told to stop.
	listenerErrors = []string{
		"setting up serving from embedded etcd failed",
		"stopping insecure grpc server", "stopped insecure grpc server",
		"stopping secure grpc server", "stopped secure grpc server",
	}
)

// A quietCore leaves out those of etcd's warnings and errors that come with every start and stop.
type quietCore struct {
	zapcore.Core
	stopping *atomic.Bool
}

func (c quietCore) With(fields []zapcore.Field) zapcore.Core {
	return quietCore{c.Core.With(fields), c.stopping}
}

func (c quietCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	begins := func(prefix string) bool { return strings.HasPrefix(entry.Message, prefix) }
	if slices.ContainsFunc(flagAdvice, begins) || (c.stopping.Load() && slices.ContainsFunc(listenerErrors, begins)) {
		return checked
	}
	return c.Core.Check(entry, checked)
}
