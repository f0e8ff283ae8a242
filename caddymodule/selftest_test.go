package caddymodule

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestThisBuildPassesTheSelfTest(t *testing.T) {
	require.NoError(t, runChecks(buildChecks))
}

func TestTheSelfTestNamesEachFailureWithItsModuleAndTheRemedy(t *testing.T) {
	err := runChecks([]check{
		{"first", grpcModule, func() error { return errors.New("the cause") }},
		{"sound", caddyModule, func() error { return nil }},
		{"second", etcdModule, func() error { panic("a field has gone") }},
	})
	require.Regexp(t, `^self-test "first" fails with google.golang.org/grpc \S+: the cause; upgrade the plugin, or build with`, err.Error())
	require.ErrorContains(t, err, `self-test "second" fails with `+etcdModule)
	require.NotContains(t, err.Error(), "sound")
}
